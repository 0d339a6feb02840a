"""Settings, as the properties that a handler gets in its warm-up call."""

from collections.abc import Mapping
from typing import Any

from headrace.contracts.settings import Setting, Settings

_OPTION = "option."


def properties_of(settings: Settings) -> dict[str, Any]:
    """Each setting appears under its declared spelling and the user's. An option wins over a plain key."""
    entries = sorted(settings.entries.items(), key=lambda item: item[0].startswith(_OPTION))
    names = {name: entry.value for key, entry in entries if key != "option.env" for name in (key, entry.key)}
    return {name[len(_OPTION) :] if name.lower().startswith(_OPTION) else name: value for name, value in names.items()}


def settings_of(properties: Mapping[str, Any]) -> Settings:
    known = Settings()

    def key_of(name: str, value: str) -> str:
        if name == "engine":  # DJL's engine and Headrace's backend share this property.
            return name if value.lower() in ("deepspeed", "fastertransformer", "onnxruntime") else _OPTION + name
        return name if known.knows(name) else _OPTION + name

    entries = (Setting(key_of(name, str(value)), str(value), "properties") for name, value in properties.items())
    return Settings(entries, are_tidy=True)
