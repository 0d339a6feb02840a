"""Finds the LoRA adapters that a model starts with."""

from pathlib import Path

from headrace.contracts.errors import ConfigError
from headrace.contracts.settings import Setting, Settings
from headrace.sources.entry_point import Entry
from headrace.sources.hub import download

_KEY = "option.lora_adapters"


def find_adapters(model_dir: Path | None, settings: Settings, entry: Entry | None) -> dict[str, str] | None:
    """Each adapter's folder, by name. None if the model is to have no adapters, now or later."""
    is_enabled = settings["option.enable_lora"]
    if is_enabled is False or (not is_enabled and entry and entry.handles and not entry.takes_adapters):
        return None
    home = model_dir or Path.cwd()
    places = [
        parent / "adapters"
        for parent in (settings["option.model_id"] and home / settings["option.model_id"], model_dir)
        if parent
    ]
    children = [child for place in places if place.is_dir() for child in sorted(place.iterdir())]
    folders = {child.name: child for child in children if child.is_dir() and not child.name.startswith((".", "__"))}
    for item in filter(None, map(str.strip, (settings[_KEY] or "").split(","))):
        name, equals, place = map(str.strip, item.partition("="))
        if not (name and (place or not equals)):
            raise settings.error(_KEY, "expected Hub ids, id@revision or name=path, separated by commas")
        folders[name if equals else name.partition("@")[0]] = _folder(place or name, home, settings)
    return {name: str(folder) for name, folder in folders.items()} if folders or is_enabled else None


def _folder(place: str, home: Path, settings: Settings) -> Path:
    if (local := home / Path(place).expanduser()).exists():
        return local
    hub_id, _, revision = place.partition("@")
    own = Settings([Setting("option.model_id", hub_id, _KEY), Setting("option.revision", revision, _KEY)])
    try:
        return download(hub_id, own)
    except ConfigError as error:
        raise settings.error(_KEY, str(error).removeprefix(f"{_KEY}: option.model_id=")) from error
