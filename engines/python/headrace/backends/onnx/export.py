"""`python -m headrace.backends.onnx.export WEIGHTS FILE`: writes a float32 decoder with Optimum's names."""

import argparse
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, DynamicCache


class _Step(torch.nn.Module):
    """One graph serves both prefill, with a past of length zero, and decode."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor, position_ids: Tensor, past: list[Tensor]
    ) -> list[Tensor]:
        cache = DynamicCache()
        for layer, (keys, values) in enumerate(zip(past[::2], past[1::2], strict=True)):
            cache.update(keys, values, layer)
        output = self.model(input_ids=input_ids, attention_mask=attention_mask, position_ids=position_ids, cache=cache)
        return [output.logits, *(tensor for layer in cache.layers for tensor in (layer.keys, layer.values))]


def export(model: Any, file: Path) -> None:
    cache = DynamicCache()
    with torch.no_grad():
        model(input_ids=torch.zeros(2, 5, dtype=torch.long), cache=cache, use_cache=True)
    past = [tensor.contiguous() for layer in cache.layers for tensor in (layer.keys, layer.values)]
    names = [f"{number}.{kind}" for number in range(len(cache.layers)) for kind in ("key", "value")]
    # No size is 0 or 1, or equal to another, since the exporter would specialise the graph on that.
    sample = (
        torch.zeros(2, 3, dtype=torch.long),
        torch.ones(2, 8, dtype=torch.long),
        torch.arange(5, 8).repeat(2, 1),
        past,
    )
    free = torch.export.Dim.DYNAMIC
    torch.onnx.export(
        _Step(model).eval(),
        sample,
        file,
        input_names=["input_ids", "attention_mask", "position_ids", *(f"past_key_values.{name}" for name in names)],
        output_names=["logits", *(f"present.{name}" for name in names)],
        dynamic_shapes=(*[{0: free, 1: free}] * 3, [{0: free, 2: free}] * len(past)),
        opset_version=18,
    )


def quantize(file: Path) -> None:
    """Weight-only int8, by blocks. Quantising whole tensors, as `quantize_dynamic` does, ruins small models."""
    import onnx
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantizer = MatMulNBitsQuantizer(onnx.load(file), bits=8, block_size=32, is_symmetric=True, accuracy_level=4)
    quantizer.process()
    file.with_suffix(".onnx.data").unlink(missing_ok=True)
    quantizer.model.save_model_to_file(str(file), use_external_data_format=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("weights")
    parser.add_argument("file", type=Path)
    parser.add_argument("--int8", action="store_true")
    parser.add_argument("--trust-remote-code", action="store_true")
    given = parser.parse_args()
    options = {"dtype": torch.float32, "attn_implementation": "eager", "trust_remote_code": given.trust_remote_code}
    export(AutoModelForCausalLM.from_pretrained(given.weights, **options), given.file)
    if given.int8:
        quantize(given.file)


if __name__ == "__main__":
    main()
