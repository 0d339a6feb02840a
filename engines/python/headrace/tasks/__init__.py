"""What models do besides generating text: embeddings, reranking, classification and the like."""

from importlib import import_module

from headrace.backends import blaming
from headrace.contracts.plan import Share
from headrace.contracts.settings import Settings
from headrace.planning.task import EMBEDDING, QUESTIONS, RANKING, TENSORS
from headrace.tasks.batching import Task

_CLASSES = {
    EMBEDDING: "embedding.Embedding",
    TENSORS: "tensors.Tensors",
    **dict.fromkeys((RANKING, "text-classification"), "ranking.Classification"),
    QUESTIONS: "question_answering.QuestionAnswering",
}


def load_task(weights_dir: str, settings: Settings, share: Share) -> Task:
    module, _, name = _CLASSES.get(settings["option.task"], "pipeline.Pipeline").partition(".")
    with blaming(weights_dir):
        task: Task = getattr(import_module(f"{__name__}.{module}"), name)(weights_dir, settings, share)
    return task
