"""Tells what a model does."""

from pathlib import Path

from headrace.checkpoints.files import is_onnx_only, read_config
from headrace.contracts.settings import Settings

EMBEDDING = "text-embedding"
RANKING = "text-ranking"
TENSORS = "tensors"
QUESTIONS = "question-answering"

_GENERATING = ("text-generation", "text2text-generation", "summarization", "translation")
_SYNONYMS = {
    **dict.fromkeys(("feature-extraction", "sentence-similarity", "text_embedding", "embed", "embedding"), EMBEDDING),
    **dict.fromkeys(("rerank", "reranking", "score"), RANKING),
    **dict.fromkeys(("generate", "conversational"), "text-generation"),
    **dict.fromkeys(("sentiment-analysis", "classify"), "text-classification"),
}
_BY_SUFFIX = {
    **dict.fromkeys(("WhisperForConditionalGeneration", "ForCTC"), "automatic-speech-recognition"),
    **dict.fromkeys(("CausalLM", "LMHeadModel", "BloomModel", "ConditionalGeneration"), "text-generation"),
    **dict.fromkeys(("MTModel", "EncoderDecoderModel"), "text-generation"),
    "TapasForQuestionAnswering": "table-question-answering",
    "ForTokenClassification": "token-classification",
    "ForQuestionAnswering": QUESTIONS,
    "ForMaskedLM": "fill-mask",
    "ForImageClassification": "image-classification",
    "ForObjectDetection": "object-detection",
    "ForAudioClassification": "audio-classification",
    "Model": EMBEDDING,
}


def generates(task: str) -> bool:
    return task.startswith(_GENERATING)


def with_task(weights_dir: Path, settings: Settings) -> Settings:
    """Sets `option.task`, in its one spelling."""
    named = RANKING if settings["reranking"] else settings["option.task"]
    task = _infer(weights_dir) if named in (None, "auto") else _SYNONYMS.get(named, named)
    if task is None:
        raise settings.error("option.task", f"set it, because {weights_dir / 'config.json'} does not show the task")
    if is_onnx_only(weights_dir) and not (generates(task) or task in (EMBEDDING, TENSORS)):
        raise settings.error(
            "option.task", f"{task} needs the model's own weights; an ONNX file can be served as {TENSORS}"
        )
    config = read_config(weights_dir)
    if task == "text-generation" and config.get("is_encoder_decoder"):
        task = "text2text-generation"
    return settings.with_value("option.task", task)


def check_pipeline_task(task: str, settings: Settings) -> None:
    from transformers.pipelines import get_supported_tasks

    if task not in get_supported_tasks():
        raise settings.error("option.task", "there is no such task; docs/tasks.md lists them")


def _infer(weights_dir: Path) -> str | None:
    if is_onnx_only(weights_dir) and not read_config(weights_dir):
        return EMBEDDING if (weights_dir / "tokenizer.json").exists() else TENSORS
    architecture = (read_config(weights_dir).get("architectures") or ["CausalLM"])[0]
    if architecture.endswith("ForSequenceClassification"):
        return "text-classification"
    if (weights_dir / "modules.json").exists():
        return EMBEDDING
    return next((task for suffix, task in _BY_SUFFIX.items() if architecture.endswith(suffix)), None)
