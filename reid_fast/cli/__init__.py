"""The `reid-fast` command. Each command imports what it needs only when it runs."""

import atexit
import gc
import io
import sys
from collections.abc import Mapping
from typing import Annotated, NoReturn

import typer

from reid_fast import __version__
from reid_fast.cli import gallery
from reid_fast.cli.adapt import adapt
from reid_fast.cli.build import build
from reid_fast.cli.check import check
from reid_fast.cli.console import showing_messages
from reid_fast.cli.data import data
from reid_fast.cli.demo import demo
from reid_fast.cli.detector import detector
from reid_fast.cli.evaluate import evaluate
from reid_fast.cli.experiment import experiment
from reid_fast.cli.explain import explain
from reid_fast.cli.harvest import HarvestCommand, harvest
from reid_fast.cli.options import Command
from reid_fast.cli.review import review
from reid_fast.cli.search import search
from reid_fast.cli.track import track
from reid_fast.cli.train import train
from reid_fast.core.errors import OUT_OF_MEMORY, ReidError
from reid_fast.core.urls import without_urls

_COMMANDS: tuple[Command, ...] = (
    harvest,
    data,
    train,
    experiment,
    build,
    adapt,
    check,
    evaluate,
    search,
    explain,
    detector,
    track,
    review,
    demo,
)
# The extra that installs each optional module.
_EXTRAS = {
    **dict.fromkeys(("torch", "timm", "tensorboard", "matplotlib", "sklearn"), "train"),
    **dict.fromkeys(("onnxscript", "onnx_graphsurgeon"), "export"),
    **dict.fromkeys(("av", "anyascii"), "video"),
    "transformers": "detector",
    "spectral": "envi",
}


def _app(description: str, commands: Mapping[str, Command]) -> typer.Typer:
    app = typer.Typer(
        help=description,
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    for name, command in commands.items():
        app.command(name, cls=HarvestCommand if command is harvest else None)(command)
    return app


def _print_version(asked: bool) -> None:
    if asked:
        print(f"reid-fast {__version__}")
        raise typer.Exit


def _shared_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version and exit.")
    ] = False,
) -> None:
    """Declares the options that come before a command's name."""


def main(only: str | None = None) -> None:
    """Run the command line. A user's mistake ends in a message, not a traceback.

    Args:
        only: The name of the one command to run, for a script that stands for it.
    """
    # As it exits, Python searches every imported module for garbage, which takes a tenth of a short command's time.
    atexit.register(gc.freeze)
    commands = {command.__name__: command for command in _COMMANDS if only in (None, command.__name__)}
    app = _app("Person re-identification across visible and infrared cameras.", commands)
    if only is None:
        app.callback()(_shared_options)
        app.add_typer(_app("Enrol, list and erase people, and set the threshold.", gallery.COMMANDS), name="gallery")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="surrogateescape")  # a path that is not UTF-8 is printed as its own bytes
    try:
        with showing_messages():
            app()
    except ReidError as error:
        _fail(str(error))
    except OSError as error:
        _fail(f"{error}. Check the path, its permissions and the free space.")
    except MemoryError:
        _fail(OUT_OF_MEMORY)
    except ModuleNotFoundError as error:
        if error.name not in _EXTRAS:
            raise
        extra = _EXTRAS[error.name]
        _fail(
            f"This needs {error.name}, which comes with the {extra} extra. "
            f'Run: pip install "reid-fast[{extra}]", or in a clone: pip install ".[{extra}]"'
        )


def _fail(message: str) -> NoReturn:
    sys.exit(f"Error: {without_urls(message, sys.argv[1:])}")
