"""What models do besides generating text: embeddings, reranking, classification and the like."""

from headrace.backends import blaming
from headrace.contracts.plan import Share
from headrace.contracts.settings import Settings
from headrace.loading.task import EMBEDDING, RANKING
from headrace.tasks.batching import Task


def load_task(weights_dir: str, settings: Settings, share: Share) -> Task:
    from headrace.tasks.embedding import Embedding
    from headrace.tasks.pipeline import Pipeline
    from headrace.tasks.question_answering import QuestionAnswering
    from headrace.tasks.ranking import Classification

    kinds: dict[str, type[Embedding | Pipeline | QuestionAnswering]] = {
        EMBEDDING: Embedding,
        RANKING: Classification,
        "text-classification": Classification,
        "question-answering": QuestionAnswering,
    }
    with blaming(weights_dir):
        return kinds.get(settings["option.task"], Pipeline)(weights_dir, settings, share)
