"""What models do besides generating text: embeddings, reranking, classification and the like."""

from collections.abc import Callable

from headrace.backends import blaming
from headrace.contracts.plan import Share
from headrace.contracts.settings import Settings
from headrace.planning.planner import ResolvedModel
from headrace.planning.task import EMBEDDING, QUESTIONS, RANKING, TENSORS
from headrace.tasks.batching import Task


def load_task(model: ResolvedModel, share: Share) -> Task:
    with blaming(str(model.weights)):
        return _task_class(model.task)(str(model.weights), model.settings, share)


def _task_class(task: str) -> Callable[[str, Settings, Share], Task]:
    """Imports only the task that is asked for, because most tasks need PyTorch."""
    if task == EMBEDDING:
        from headrace.tasks.embedding import Embedding

        return Embedding
    if task == TENSORS:
        from headrace.tasks.tensors import Tensors

        return Tensors
    if task in (RANKING, "text-classification"):
        from headrace.tasks.ranking import Classification

        return Classification
    if task == QUESTIONS:
        from headrace.tasks.question_answering import QuestionAnswering

        return QuestionAnswering
    from headrace.tasks.pipeline import Pipeline

    return Pipeline
