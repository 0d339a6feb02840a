"""Rewrites a Lark grammar so that it matches its sentences as they stand inside a JSON string.

The result is one terminal. llguidance's lexer never backtracks, so between two terminals it could not tell whether a
backslash continues the first. A recursive grammar therefore does not compile.
"""

import json
import re

from headrace.text.grammar.rules import literal

_TOKEN = re.compile(
    r"""(?P<dropped>(?://|\#)[^\n]*|->[ \t]*\w+|^[ \t]*[?!](?=\w))
    |%import[ \t]+common\.(?P<imported>\w+)
    |(?P<string>"(?:[^"\\\n]|\\.)*+")(?!i)
    |/(?P<regex>(?:[^/\\\n]|\\.)++)/(?![a-z])
    |(?P<name>[A-Za-z_][\w-]*)
    |(?P<unknown>[%"/<])""",
    re.MULTILINE | re.VERBOSE,
)
_ATOM = re.compile(r"(?P<kept>\(\?:|[()|*+?]|\{[\d,]+\})|\[\^?\]?(?:[^\]\\]|\\.)*+\]|\\x\w\w|\\u\w{4}|\\.|.")
_COMMON = {"LF": r"\n", "CR": r"\r", "NEWLINE": r"(\r?\n)+", "WS": r"[ \t\r\n]+", "DIGIT": "[0-9]", "INT": "[0-9]+"}


def quoted_grammar(lark: str) -> str | None:
    """None if the grammar uses something that cannot be rewritten."""
    try:
        return f'start: "\\"" OWN_START_RULE "\\""\n{_TOKEN.sub(_rewritten, lark)}'
    except (ValueError, KeyError, re.error):
        return None


def _rewritten(token: re.Match[str]) -> str:
    if token["unknown"]:
        raise ValueError(token[0])
    if name := token["imported"]:
        return f"{_terminal_name(name)}: {_regex(_COMMON[name])}"
    if token["string"]:
        return literal(literal(json.loads(token["string"]))[1:-1])
    return _regex(token["regex"]) if token["regex"] else _terminal_name(token["name"]) if token["name"] else ""


def _terminal_name(name: str) -> str:
    return f"OWN_{name.upper()}{'' if name.isupper() else '_RULE'}"


def _regex(pattern: str) -> str:
    if re.search(r"\(\?(?!:)", pattern):
        raise ValueError(pattern)
    return f"/{_ATOM.sub(lambda atom: atom['kept'] or _character(atom[0]), pattern)}/"


def _character(atom: str) -> str:
    """Those of the atom's characters that need no escape, or the escape of one that does."""
    escapes = [re.escape(literal(character)[1:-1]) for character in '"\\\n\r\t' if re.fullmatch(atom, character)]
    own = r"[^\n]" if atom == "." else atom if atom[0] in "[\\" else rf"\x{{{ord(atom):x}}}"
    return "(?:" + "|".join([rf"[{own}&&[^\x22\\\x00-\x1f]]", *escapes]) + ")"
