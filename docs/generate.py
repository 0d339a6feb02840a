"""`make docs`: writes the tables of settings.md from the declarations that the server reads."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from headrace.contracts.settings import DECLARATIONS
from headrace.launch.precedence import SERVER_DECLARATIONS

PAGE = Path(__file__).with_name("settings.md")
_HEAD = "| Key | Values | Default | Meaning |\n|---|---|---|---|\n"


def page() -> str:
    tables = map(_table, (DECLARATIONS, SERVER_DECLARATIONS))
    return re.sub(re.escape(_HEAD) + r"(\|.*\n)*", lambda _: next(tables), PAGE.read_text())


def _table(declarations: Iterable[Mapping[str, Any]]) -> str:
    rows = []
    for each in declarations:
        names = ", ".join(f"`{name}`" for name in (each["key"], *each.get("aliases", ())))
        values = ", ".join(f"`{choice}`" for choice in each.get("choices", ())) or each["type"]
        default = f"`{each['default']}`" if "default" in each else ""
        rows.append(f"| {names} | {values} | {default} | {each['meaning']} |\n")
    return _HEAD + "".join(rows)


if __name__ == "__main__":
    PAGE.write_text(page())
