"""The names of the tasks, and the routes that are each one's own."""

from headrace.contracts.errors import InvalidRequestError

GENERATION = "text-generation"
EMBEDDING = "text-embedding"
RANKING = "text-ranking"
CLASSIFICATION = "text-classification"
SPEECH = "automatic-speech-recognition"
QUESTIONS = "question-answering"
TENSORS = "tensors"
ENCODER_TASKS = (EMBEDDING, RANKING, CLASSIFICATION)

ROUTES = {
    GENERATION: (
        *("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages", "/v1/messages/count_tokens"),
        *("/", "/generate", "/generate_stream", "/infill", "/tokenize", "/detokenize", "/chat_tokenize"),
    ),
    EMBEDDING: ("/v1/embeddings", "/embed"),
    RANKING: ("/v1/rerank", "/v2/rerank", "/rerank", "/score", "/v1/score"),
    SPEECH: ("/v1/audio/transcriptions", "/v1/audio/translations"),
}
"""Every model also takes /invocations."""

_DEEDS = {
    GENERATION: "generates text",
    EMBEDDING: "embeds texts",
    RANKING: "reranks texts",
    SPEECH: "transcribes speech",
}


def wrong_route(model_name: str, task: str) -> InvalidRequestError:
    routes = " or ".join([*ROUTES.get(task, ())[:1], "/invocations"])
    deed = _DEEDS.get(task, f"is a model for {task}")
    advice = f"Use {routes}" + (f", or load it with option.task={EMBEDDING}" if task == "fill-mask" else "")
    return InvalidRequestError(f"{model_name} {deed}, and does not serve this route. {advice}.", "model")
