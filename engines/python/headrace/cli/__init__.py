"""The `headrace` command."""

import typer

from headrace.cli.serve import serve

app = typer.Typer(no_args_is_help=True, add_completion=False, context_settings={"help_option_names": ["-h", "--help"]})
app.command(no_args_is_help=True)(serve)


@app.callback()
def main() -> None:
    """A server for language models."""
