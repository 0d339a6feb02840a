"""The fields of a chat request that DJL reads."""

from collections.abc import Container
from typing import Any

_DEFAULTS: dict[str, Any] = {
    **dict.fromkeys(("model", "user", "logit_bias", "top_logprobs", "max_tokens", "seed", "stop")),
    **dict.fromkeys(("frequency_penalty", "presence_penalty"), 0.0),
    **dict.fromkeys(("temperature", "top_p"), 1.0),
    **dict.fromkeys(("logprobs", "stream", "ignore_eos"), False),
    "n": 1,
}


class ChatProperties:
    """Other fields are dropped. The service checks the values, when it gets them as parameters."""

    def __init__(self, messages: list[dict[str, Any]], **fields: Any) -> None:
        self.messages = messages
        vars(self).update({name: fields.get(name, default) for name, default in _DEFAULTS.items()})

    def model_dump(
        self, by_alias: bool = False, exclude_none: bool = False, exclude: Container[str] = ()
    ) -> dict[str, Any]:
        return {
            "max_new_tokens" if by_alias and name == "max_tokens" else name: value
            for name, value in vars(self).items()
            if name not in exclude and name not in ("model", "user") and not (exclude_none and value is None)
        }
