"""What is decided about a model before it is loaded."""

from dataclasses import dataclass, field

from headrace.contracts.settings import Setting

_LEAST_CACHE_BYTES = 256 << 20


@dataclass(frozen=True, slots=True)
class Device:
    """The CPU or the GPUs that hold one copy of a model."""

    kind: str = "cpu"
    ids: tuple[int, ...] = ()  # Indices among the GPUs that the server sees.


@dataclass(frozen=True, slots=True)
class ModelPlan:
    """What every worker loads."""

    model_dir: str | None
    settings: list[Setting]
    memory_bytes: int  # Available before any worker started.
    num_models: int  # On this server.
    num_ranks: int | None  # The processes of one worker under tensor parallelism, or None without it.
    worker_address: str | None = None  # If set, a standalone worker on this socket has loaded the model.


@dataclass(frozen=True, slots=True)
class MemoryPlan:
    """Main memory. All 0 for workers that the frontend does not start itself."""

    budget_bytes: int = 0  # For all models' workers together.
    worker_bytes: int = 0  # About what one of this model's workers takes, without its KV cache.
    cache_bytes: int = 0  # The smallest KV cache that it should start with.


@dataclass(frozen=True, slots=True)
class PoolPlan:
    """The settings that the frontend acts on."""

    python: str
    environment: dict[str, str]
    devices: list[Device]
    min_workers: int  # This and `max_workers` are per device.
    max_workers: int
    queue_size: int
    max_requests: int | None  # Queued and running.
    batch_size: int
    batch_delay_millis: int
    idle_seconds: int
    predict_seconds: int
    load_seconds: int
    retry_threshold: int
    served_name: str | None
    aliases: list[str]
    adapters: dict[str, str] | None  # LoRA folders, by name. None if the model takes no adapters.
    routes: list[str]  # Those that are its task's own, on which a request need not name it. Empty for a handler.
    speaks_tgi: bool  # On /invocations.
    info: dict[str, str | int | None]  # For TGI's /info.
    chats: bool = False
    memory: MemoryPlan = field(default_factory=MemoryPlan)


@dataclass(frozen=True, slots=True)
class Share:
    """One worker's part of the machine."""

    num_threads: int
    memory_bytes: int
    cache_share: float  # The KV cache's fraction of the memory that the weights leave.
    device: str = "cpu"  # As a `device_map` of `transformers`: "cpu", "cuda:0", or "auto" for every visible GPU.
    cores: tuple[int, ...] = ()  # If the threads are pinned: a CPU for each thread.
    num_ranks: int = 1  # The tensor parallel degree. This process is one of the ranks.
    num_models: int = 1  # On this server.
    granted_bytes: int | None = None  # What other models' workers leave of the main memory. None if there are none.

    def spare_bytes(self, weight_bytes: int) -> int:
        return min(self.memory_bytes, self.granted_bytes or self.memory_bytes) - weight_bytes

    def cache_bytes(self, weight_bytes: int) -> int:
        """The KV cache's usual size. It has a floor, since of a great many models only a few are loaded at a time."""
        equal_share = (self.memory_bytes - weight_bytes) * self.cache_share
        usual = max(equal_share, min(equal_share * self.num_models, least_cache_bytes(weight_bytes)))
        return int(min(usual, self.spare_bytes(weight_bytes)))


def least_cache_bytes(weight_bytes: int) -> int:
    return max(_LEAST_CACHE_BYTES, weight_bytes // 4)


@dataclass(frozen=True, slots=True)
class LoadPlan:
    """What a backend loads."""

    weights: str  # A folder, or a GGUF file.
    backend: str
    quantize: str | None  # "int8" or "int4", for the weights that are stored as floats.
    share: Share


@dataclass(frozen=True, slots=True)
class EncoderPlan:
    """What a backend loads for embedding, reranking or classification."""

    load: LoadPlan
    max_tokens: int  # The longest input that is of use. The model may take less.
    classifies: bool = False  # It gives a row of logits for each input, and not hidden states.
    scored_ids: tuple[int, ...] = ()  # If set, it is a language model, and the row has these tokens' logits.
    pad_id: int | None = 0  # None if padding after an input would change its result.
