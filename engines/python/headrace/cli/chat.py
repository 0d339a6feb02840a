"""`headrace chat`: a conversation in the terminal."""

import logging
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from headrace.client.openai_api import Client, text_of
from headrace.contracts.errors import ConfigError, HeadraceError
from headrace.dialects.openai.image_part import image_part
from headrace.launch.options import ApiKey, Options, ServedModel, read_flags
from headrace.launch.output import as_text, exiting_on_error
from headrace.sources.archives import is_archive
from headrace.sources.locations import without_secrets
from headrace.vision.files import ImageError
from headrace.vision.pixels import open_image

Messages = list[dict[str, Any]]
Answerer = Callable[[Messages], Iterator[str]]

_HELP = "/image FILE adds an image. /clear starts again. Ctrl-C stops an answer. Ctrl-D or /exit leaves."


def chat(
    source: Annotated[
        str, typer.Argument(metavar="MODEL|URL", help="What `headrace serve` takes, or an OpenAI-style server's URL.")
    ],
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="The system message.")] = None,
    temperature: Annotated[float | None, typer.Option(min=0, help="0 always takes the likeliest token.")] = None,
    max_tokens: Annotated[int | None, typer.Option(min=1, help="The most tokens in one answer.")] = None,
    model: ServedModel = None,
    api_key: ApiKey = None,
    options: Options = None,
) -> None:
    """Talk to a model, in this process or on a server. Each line of input is one message."""
    given = {"temperature": temperature, "max_tokens": max_tokens}
    parameters = {name: value for name, value in given.items() if value is not None}
    with exiting_on_error():
        if not _is_server(source):
            answer = _in_process(source, options, parameters)
        elif options:
            raise ConfigError("-o is for a model that runs here. A server has its own settings.")
        else:
            client = Client(source, api_key)
            answer = partial(_from_server, client, {"model": model or client.first_model(), **parameters})
        _converse(answer, [{"role": "system", "content": system}] if system else [])


def _is_server(source: str) -> bool:
    name = without_secrets(source).lower()
    is_address = re.match(r"https?://|[\w.-]+:[0-9]+(/|$)", name)
    return bool(is_address) and not is_archive(name) and not name.endswith((".gguf", ".onnx"))


def _in_process(source: str, options: list[str] | None, parameters: dict[str, Any]) -> Answerer:
    from headrace.llm import LLM
    from headrace.worker.logs import configure_log

    configure_log(without_secrets(source), shows_progress=True)
    llm = LLM(source, **{flag.key.removeprefix("option."): flag.value for flag in read_flags(options, None, False)})
    logging.getLogger("headrace").setLevel(logging.WARNING)
    return partial(llm.stream, **parameters)


def _from_server(client: Client, fields: dict[str, Any], messages: Messages) -> Iterator[str]:
    return map(text_of, client.stream("chat/completions", {**fields, "messages": messages}))


def _converse(answer: Answerer, opening: Messages) -> None:
    """When the input is a pipe, prints only the answers and stops at the first error."""
    messages, is_terminal = [*opening], sys.stdin.isatty()
    if is_terminal:
        import readline  # noqa: F401  Importing it gives `input` line editing and a history.

        typer.secho(_HELP, dim=True)
    images: list[dict[str, Any]] = []
    for line in _lines("> " if is_terminal else ""):
        command, _, argument = line.partition(" ")
        try:
            if line.lower() == "/clear":
                messages, images = [*opening], []
            elif command.lower() == "/image":
                images.append(_read_image(argument))
            else:
                content, images = [*images, {"type": "text", "text": line}] if images else line, []
                asked = [*messages, {"role": "user", "content": content}]
                messages = [*asked, {"role": "assistant", "content": _show(answer(asked), is_terminal)}]
        except HeadraceError as error:
            if not is_terminal:
                raise
            typer.secho(f"Error: {as_text(str(error))}", fg="red", err=True)


def _read_image(name: str) -> dict[str, Any]:
    """A terminal quotes the name of a file that is dropped on it, or escapes its spaces."""
    file = Path(re.sub(r"\\(.)", r"\1", name.strip(" '\""))).expanduser()
    try:
        open_image(file.read_bytes())
    except (OSError, ImageError) as error:
        raise ConfigError(f"/image needs an image file, and {name!r} is not one: {error}") from error
    return image_part(file)


def _lines(prompt: str) -> Iterator[str]:
    with suppress(EOFError, KeyboardInterrupt):
        while (line := input(prompt).strip()).lower() not in ("/exit", "/quit"):
            if line:
                yield line
    if prompt:
        print()


def _show(pieces: Iterator[str], is_terminal: bool) -> str:
    """Prints the answer, and returns its text up to any Ctrl-C."""
    text = ""
    with suppress(*[KeyboardInterrupt] * is_terminal):
        for piece in pieces:
            text += piece
            print(as_text(piece), end="", flush=True)
    print("\n" if is_terminal else "")
    return text
