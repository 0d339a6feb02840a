"""Errors, typed by what happens next."""

GPU_ADVICE = (
    "To need less, lower option.max_rolling_batch_prefill_tokens, option.max_rolling_batch_size or "
    "option.max_batch_total_tokens, set option.quantize=int8, or use more GPUs with option.tensor_parallel_degree."
)


class HeadraceError(Exception):
    """The base of every error that Headrace raises on purpose."""

    def __init__(self, message: str) -> None:
        super().__init__(message.encode(errors="backslashreplace").decode())  # It may quote a lone surrogate.


class ConfigError(HeadraceError):
    """The model cannot load. The message is complete: it needs no traceback."""


class NoModelError(ConfigError):
    """No model exists at the given path, URL or Hub id."""


class NoMemoryError(ConfigError):
    """Memory ran out. The same load might succeed once another model is unloaded."""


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
    """A running request failed. Other requests go on."""


def is_out_of_memory(error: BaseException) -> bool:
    """Matches by name and message too, so that PyTorch need not be installed."""
    is_named_so = isinstance(error, MemoryError | NoMemoryError) or type(error).__name__ == "OutOfMemoryError"
    return is_named_so or "CUDA out of memory" in str(error) or "CUDA error: out of memory" in str(error)
