"""What models do besides generating text: embeddings, reranking, classification, transcription and the like."""

from collections.abc import Callable

from headrace.backends import blaming
from headrace.contracts.plan import LoadPlan, Share
from headrace.contracts.settings import Settings
from headrace.contracts.tasks import EMBEDDING, ENCODER_TASKS, QUESTIONS, SPEECH, TENSORS
from headrace.planning.encoder import recipe_for
from headrace.planning.planner import ResolvedModel
from headrace.tasks.batching import Task


def load_task(model: ResolvedModel, load: LoadPlan) -> Task:
    """Imports only the task that is asked for, because most tasks need PyTorch."""
    with blaming(str(model.weights)):
        if model.task not in ENCODER_TASKS:
            return _task_class(model.task)(load.weights, model.settings, load.share)
        from headrace.tasks.classification import Classification
        from headrace.tasks.embedding import Embedding

        kind = Embedding if model.task == EMBEDDING else Classification
        return kind(recipe_for(model.task, model.weights), load, model.settings)


def needs_pytorch(model: ResolvedModel, load: LoadPlan) -> bool:
    if model.task not in ENCODER_TASKS or load.backend == "transformers":
        return model.task != TENSORS
    return any(module.kind == "Dense" for module in recipe_for(model.task, model.weights).modules)


def _task_class(task: str) -> Callable[[str, Settings, Share], Task]:
    if task == TENSORS:
        from headrace.tasks.tensors import Tensors

        return Tensors
    if task == QUESTIONS:
        from headrace.tasks.question_answering import QuestionAnswering

        return QuestionAnswering
    if task == SPEECH:
        from headrace.tasks.speech import Speech

        return Speech
    from headrace.tasks.pipeline import Pipeline

    return Pipeline
