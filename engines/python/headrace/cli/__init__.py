"""The `headrace` command, and `djl-serving` as another name for `headrace serve`."""

from importlib.metadata import version
from typing import Annotated

import typer

from headrace.cli.bench import bench
from headrace.cli.chat import chat
from headrace.cli.check import check
from headrace.cli.download import download_weights
from headrace.cli.serve import serve
from headrace.cli.worker import worker
from headrace.launch.tgi import TgiCommand

_CONTEXT = {"help_option_names": ["-h", "--help"]}
_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_example = "Example: headrace {}".format

app = typer.Typer(no_args_is_help=True, add_completion=False, rich_markup_mode=None, context_settings=_CONTEXT)
app.command(cls=TgiCommand, epilog=_example("serve my-model/ --port 8080 -o option.quantize=int8"))(serve)
app.command(epilog=_example(f"chat {_MODEL}"))(chat)
app.command(cls=TgiCommand, epilog=_example("check my-model/"))(check)
app.command(epilog=_example("bench http://localhost:8080 --streams 1,4,16 --chart speed.png"))(bench)
app.command(epilog=_example(f"download-weights {_MODEL}"))(download_weights)
app.command(cls=TgiCommand, epilog=_example("worker my-model/ --uds-path /tmp/worker.sock"))(worker)

djl_serving = typer.Typer(add_completion=False, rich_markup_mode=None)
djl_serving.command(cls=TgiCommand, context_settings=_CONTEXT)(serve)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(version("headrace"))
        raise typer.Exit


@app.callback()
def main(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """A server for language models."""
