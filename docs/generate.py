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
    for declaration in declarations:
        names = ", ".join(f"`{name}`" for name in (declaration["key"], *declaration.get("aliases", ())))
        values = ", ".join(f"`{choice}`" for choice in declaration.get("choices", ())) or declaration["type"]
        default = f"`{declaration['default']}`" if "default" in declaration else ""
        rows.append(f"| {names} | {values} | {default} | {declaration['meaning']} |\n")
    return _HEAD + "".join(rows)


if __name__ == "__main__":
    PAGE.write_text(page())
