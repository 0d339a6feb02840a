"""Works out a model's task, such as text generation or embedding."""

from pathlib import Path

from headrace.checkpoints.files import is_onnx_only, read_config
from headrace.checkpoints.sentence_transformers import is_cross_encoder
from headrace.contracts.settings import Settings
from headrace.contracts.tasks import CLASSIFICATION, EMBEDDING, GENERATION, QUESTIONS, RANKING, ROUTES, SPEECH, TENSORS

_GENERATING = ("text-generation", "text2text-generation", "summarization", "translation")
_SYNONYMS = {
    **dict.fromkeys(("feature-extraction", "sentence-similarity", "text_embedding", "embed", "embedding"), EMBEDDING),
    **dict.fromkeys(("rerank", "reranking", "score"), RANKING),
    **dict.fromkeys(("generate", "conversational"), "text-generation"),
    "transcription": SPEECH,
    **dict.fromkeys(("sentiment-analysis", "classify"), CLASSIFICATION),
}
_BY_SUFFIX = {
    **dict.fromkeys(("WhisperForConditionalGeneration", "ForCTC"), SPEECH),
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


def choose_task(weights_dir: Path, settings: Settings) -> str:
    """The task that the settings name or the config implies, by its canonical name."""
    named = RANKING if settings["reranking"] else settings["option.task"]
    task = _infer(weights_dir) if named in (None, "auto") else _SYNONYMS.get(named, named)
    if task is None:
        raise settings.error("option.task", f"set it, because {weights_dir / 'config.json'} does not show the task")
    if is_onnx_only(weights_dir) and not (generates(task) or task in (EMBEDDING, TENSORS)):
        raise settings.error(
            "option.task", f"{task} needs the model's own weights; an ONNX file can be served as {TENSORS}"
        )
    if task == "text-generation" and read_config(weights_dir).get("is_encoder_decoder"):
        return "text2text-generation"
    return task


def routes_of(task: str, weights_dir: Path) -> list[str]:
    """A classifier with one label is a reranker too."""
    config = read_config(weights_dir)
    if task == CLASSIFICATION and len(config.get("id2label") or range(config.get("num_labels", 2))) == 1:
        task = RANKING
    return [*ROUTES.get(GENERATION if generates(task) else task, ())]


def check_pipeline_task(task: str, settings: Settings) -> None:
    from transformers.pipelines import get_supported_tasks

    if task not in get_supported_tasks():
        raise settings.error("option.task", "there is no such task; docs/tasks.md lists them")


def _infer(weights_dir: Path) -> str | None:
    if is_onnx_only(weights_dir) and not read_config(weights_dir):
        return EMBEDDING if (weights_dir / "tokenizer.json").exists() else TENSORS
    architecture = (read_config(weights_dir).get("architectures") or ["CausalLM"])[0]
    if architecture.endswith("ForSequenceClassification"):
        return CLASSIFICATION
    if (weights_dir / "modules.json").exists():
        return RANKING if is_cross_encoder(weights_dir) else EMBEDDING
    return next((task for suffix, task in _BY_SUFFIX.items() if architecture.endswith(suffix)), None)
