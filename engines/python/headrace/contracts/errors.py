"""Errors, typed by what happens next."""

GPU_ADVICE = (
    "To need less, lower option.max_rolling_batch_prefill_tokens, option.max_rolling_batch_size or "
    "option.max_batch_total_tokens, set option.quantize=int8, or use more GPUs with option.tensor_parallel_degree."
)


class HeadraceError(Exception):
    """The base of every error that Headrace raises on purpose."""

    def __init__(self, message: str) -> None:
        super().__init__(message.encode(errors="backslashreplace").decode())  # It may quote half a surrogate pair.


class ConfigError(HeadraceError):
    """The model cannot load. The message is complete: it needs no traceback."""


class NoModelError(ConfigError):
    """There is nothing at the place that was named."""


class NoMemoryError(ConfigError):
    """Memory ran out, so the same might succeed once another model has gone."""


class InvalidRequestError(HeadraceError):
    """The request is refused before it runs."""

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field


class ContextLengthError(InvalidRequestError):
    """The prompt, or the prompt with its answer, is longer than the model's context."""


class UntranslatableError(InvalidRequestError):
    """A bad request for a task that DJL runs inside its JVM, whose clients expect another status."""


class GenerationError(HeadraceError):
    """A running request failed. The others go on."""


def is_out_of_memory(error: BaseException) -> bool:
    """Also for the errors of libraries that need not be installed."""
    is_named_so = isinstance(error, MemoryError | NoMemoryError) or type(error).__name__ == "OutOfMemoryError"
    return is_named_so or "CUDA out of memory" in str(error) or "CUDA error: out of memory" in str(error)
