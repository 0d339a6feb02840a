"""The messages between a worker and its vision process, as MessagePack."""

from msgspec import Struct

from headrace.contracts.plan import Share
from headrace.contracts.settings import Setting


class _Message(Struct, frozen=True, tag=True):
    pass


class Start(_Message, frozen=True):
    weights_dir: str
    settings: list[Setting]
    share: Share


class Describe(_Message, frozen=True):
    """Runs the processor alone, which is quick."""

    data: bytes
    is_low_detail: bool


class Encode(Describe, frozen=True):
    pass


class Started(_Message, frozen=True):
    placeholder: str  # What a chat template writes for an image.
    token_id: int  # Of the tokens that get an image's embeddings.


class Described(_Message, frozen=True):
    text: str  # What takes the placeholder's place.
    num_tokens: int  # How many of its tokens get embeddings.


class Encoded(_Message, frozen=True):
    """As in PromptImage."""

    features: bytes
    hidden_size: int
    rope_offsets: list[list[int]] | None
    is_bidirectional: tuple[bool, bool]
    lookup_id: int  # The token whose row the model takes from its other tables, for each of the image's tokens.


class Refused(_Message, frozen=True):
    reason: str
    is_clients_fault: bool
