"""Builds the tokenizer that a GGUF file describes, so that it gives llama.cpp's ids."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

_UNKNOWN, _CONTROL, _USER_DEFINED = 2, 3, 4  # Types of tokens.
_SPACE = "\u2581"

# Published tokenizers' patterns for splitting text into words, which a file only names.
_ENDINGS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD, _SPACES = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT_2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"


def _by_letters(digits: str, marks: str = "") -> str:
    return rf"{_ENDINGS}|{_LEAD}[\p{{L}}{marks}]+|\p{{N}}{digits}| ?[^\s\p{{L}}{marks}\p{{N}}]+[\r\n]*|{_SPACES}"


def _by_case(digits: str, ending: str = "") -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|\p{{N}}{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


class _Splitting(NamedTuple):
    patterns: tuple[str, ...]
    takes_whole_words: bool = False  # A word that is a token is not built by merges.
    adds_start: bool = False  # Unless the file says.


_SPLITTINGS = {
    **dict.fromkeys(("gpt-2", "phi-2", "mpt", "olmo", "granite-docling"), _Splitting((_GPT_2,))),
    **dict.fromkeys(("smollm", "starcoder", "refact", "command-r"), _Splitting((r"\p{N}", _GPT_2))),
    **dict.fromkeys(
        ("llama3", "llama-v3", "llama-bpe", "falcon3", "lfm2"), _Splitting((_by_letters("{1,3}"),), True, True)
    ),
    **dict.fromkeys(("dbrx", "smaug-bpe"), _Splitting((_by_letters("{1,3}"),))),
    **dict.fromkeys(("glm4", "glm5"), _Splitting((_by_letters("{1,3}"),), True)),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), _Splitting((_by_letters(""),))),
    "qwen35": _Splitting((_by_letters("", r"\p{M}"),)),
    **dict.fromkeys(("tekken", "pixtral"), _Splitting((_by_case(""),), True, True)),
    "gpt-4o": _Splitting((_by_case("{1,3}", f"{_ENDINGS}?"),)),
    "deepseek-v3": _Splitting(
        (
            r"\p{N}{1,3}",
            "[\u4e00-\u9fa5\u3040-\u30ff]+",
            r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES,
        )
    ),
}
_END_TOKENS = (
    *(
        "<|eot_id|>",
        "<|eom_id|>",
        "<|im_end|>",
        "<|end|>",
        "<|return|>",
        "<|call|>",
        "<|endoftext|>",
        "<|end_of_text|>",
    ),
    *(
        "<end_of_turn>",
        "<turn|>",
        "<eos>",
        "</s>",
        "<|user|>",
        "<|observation|>",
        "<|tool_response>",
        "<end_of_utterance>",
    ),
)


def unsupported_tokenizer(metadata: Mapping[str, Any]) -> str | None:
    model, splitting = str(metadata.get("tokenizer.ggml.model")), str(metadata.get("tokenizer.ggml.pre"))
    if model == "gpt2":
        return None if splitting in _SPLITTINGS else f"the GGUF pre-tokenizer {splitting[:40]}"
    return None if model in ("llama", "gemma4") else f"the GGUF tokenizer {model[:40]}"


def build_tokenizer(metadata: Mapping[str, Any]) -> Any:
    """A `transformers` tokenizer."""
    from tokenizers import AddedToken, processors
    from transformers import PreTrainedTokenizerFast

    own = {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}
    tokens, is_byte_level = own["tokens"], own["model"] == "gpt2"
    backend = _byte_level(own) if is_byte_level else _by_characters(own)
    strips = "phi3" in str(metadata.get("general.name")).lower().replace("-", "")  # As llama.cpp knows Phi-3's.
    backend.add_tokens(
        [
            AddedToken(
                text,
                special=kind != _USER_DEFINED or text in _END_TOKENS,
                normalized=False,
                rstrip=strips and text not in ("<unk>", "<s>", "<|endoftext|>"),
            )
            for text, kind in zip(tokens, own.get("token_type", ()), strict=False)
            if kind in (_UNKNOWN, _CONTROL, _USER_DEFINED) or _is_end(text, kind)
        ]
    )
    ids = {
        name: own.get(f"{name}_token_id", usual if own["model"] == "llama" else None)
        for name, usual in (("bos", 1), ("eos", 2))
    }
    marks = {f"{name}_token": tokens[token_id] for name, token_id in ids.items() if token_id is not None}
    adds_start = own.get("add_bos_token", _SPLITTINGS[own["pre"]].adds_start if is_byte_level else True)
    if (adds_start or own["model"] == "gemma4") and ids["bos"] is not None:
        backend.post_processor = processors.TemplateProcessing(
            "BOS $A", special_tokens=[{"id": "BOS", "ids": [ids["bos"]], "tokens": [marks["bos_token"]]}]
        )
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template=metadata.get("tokenizer.chat_template"), **marks
    )


def end_token_ids(metadata: Mapping[str, Any]) -> list[int]:
    """A file names one end token, where generation_config.json lists all. So the others are known by their spelling."""
    named = (metadata.get(f"tokenizer.ggml.{name}_token_id") for name in ("eot", "eom"))
    pairs = enumerate(
        zip(metadata["tokenizer.ggml.tokens"], metadata.get("tokenizer.ggml.token_type", ()), strict=False)
    )
    found = {text: token_id for token_id, (text, kind) in pairs if _is_end(text, kind)}
    if "<|return|>" in found:  # In Harmony it ends only one message of the answer.
        found.pop("<|end|>", None)
    if "<turn|>" in found or "<end_of_turn>" in found:  # To Gemma it is an HTML tag.
        found.pop("</s>", None)
    return [*(token_id for token_id in named if token_id is not None), *found.values()]


def _is_end(text: str, kind: int) -> bool:
    """Some exporters give an end token the normal type. `</s>` really is normal in several vocabularies."""
    return text in _END_TOKENS and (kind in (_CONTROL, _USER_DEFINED) or text != "</s>")


def _ids(tokens: list[str]) -> dict[str, int]:
    return dict(zip(tokens, range(len(tokens)), strict=True))


def _listed_merges(own: Mapping[str, Any]) -> list[tuple[str, str]]:
    return [(text[: (space := text.index(" ", 1))], text[space + 1 :]) for text in own.get("merges", ())]


def _byte_level(own: Mapping[str, Any]) -> Any:
    from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

    splitting = _SPLITTINGS[own["pre"]]
    backend = Tokenizer(models.BPE(_ids(own["tokens"]), _listed_merges(own), ignore_merges=splitting.takes_whole_words))
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splitting.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Sequence([*splits, to_bytes]), decoders.ByteLevel()
    return backend


def _by_characters(own: Mapping[str, Any]) -> Any:
    """SentencePiece's kind of BPE, with a token for each byte of an unknown character."""
    from tokenizers import Tokenizer, decoders, models, normalizers

    ids, has_scores = _ids(own["tokens"]), own["model"] == "llama"
    merges = list(_merges_by_score(ids, own["scores"])) if has_scores else _listed_merges(own)
    backend, adds_space = (
        Tokenizer(models.BPE(ids, merges, byte_fallback=True)),
        own.get("add_space_prefix", has_scores),
    )
    backend.normalizer = normalizers.Sequence(
        [*[normalizers.Prepend(_SPACE)] * adds_space, normalizers.Replace(" ", _SPACE)]
    )
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence([*steps, *[decoders.Strip(" ", 1)] * adds_space])
    return backend


def _merges_by_score(ids: Mapping[str, int], scores: list[float]) -> Iterator[tuple[str, str]]:
    """SentencePiece joins the neighbours that make the best token. Of equals, here, the longest wins.

    A file that was converted without SentencePiece's model has one score for all. There the ids give the order.
    """
    has_scores = len(set(scores)) > 1
    for text in sorted(ids, key=lambda text: (-scores[ids[text]], -len(text) if has_scores else ids[text])):
        for cut in range(len(text) - 1, 0, -1):
            if text[:cut] in ids and text[cut:] in ids:
                yield text[:cut], text[cut:]
