"""The `acclimate` command. Each command imports PyTorch only once it runs, so that `--help` is instant."""

import importlib
import os
from typing import Annotated

import typer

import acclimate
from acclimate.cli.terminal import FAILED, messages, say
from acclimate.errors import AcclimateError

COMMANDS = "demo predict check calibrate serve export bench report corrupt train train-prior methods"

app = typer.Typer(help=acclimate.__doc__, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for name in COMMANDS.replace("-", "_").split():
    app.command()(getattr(importlib.import_module(f"acclimate.cli.{name}"), name))


def _print_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"acclimate {acclimate.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", help="Show the version and exit.", callback=_print_version)
    ] = False,
) -> None:
    pass


def main(arguments: list[str] | None = None) -> None:
    # Its report on loading a model would bury our one-line error.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if not messages.is_terminal:
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        app(arguments, prog_name="acclimate")
    except (AcclimateError, OSError) as error:
        say(f"Error: {' '.join(str(error).split())}", style="red")
        raise SystemExit(FAILED) from None
