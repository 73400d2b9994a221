"""The `reid-fast` command. Each command imports what it needs only when it runs."""

import sys
from collections.abc import Mapping

import typer

from reid_fast.cli import gallery
from reid_fast.cli.build import build
from reid_fast.cli.check import check
from reid_fast.cli.console import showing_messages
from reid_fast.cli.data import data
from reid_fast.cli.demo import demo
from reid_fast.cli.detector import detector
from reid_fast.cli.evaluate import evaluate
from reid_fast.cli.experiment import experiment
from reid_fast.cli.explain import explain
from reid_fast.cli.options import Command
from reid_fast.cli.search import search
from reid_fast.cli.track import track
from reid_fast.cli.train import train
from reid_fast.core.errors import OUT_OF_MEMORY, ReidError

_COMMANDS: tuple[Command, ...] = (
    data,
    train,
    experiment,
    build,
    check,
    evaluate,
    search,
    explain,
    detector,
    track,
    demo,
)
_EXTRAS = {
    **dict.fromkeys(("torch", "timm", "tensorboard", "matplotlib", "sklearn"), "train"),
    **dict.fromkeys(("onnxscript", "onnx_graphsurgeon"), "export"),
    **dict.fromkeys(("av", "trackforge"), "video"),
    "spectral": "envi",
    "transformers": "detector",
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
        app.command(name)(command)
    return app


def main(only: str | None = None) -> None:
    """Run the command line, or the one command named. A user's mistake ends in a message, not a traceback."""
    commands = {command.__name__: command for command in _COMMANDS if only in (None, command.__name__)}
    app = _app("Person re-identification across visible and infrared cameras.", commands)
    if only is None:
        app.add_typer(_app("Enrol, list and erase people, and set the threshold.", gallery.COMMANDS), name="gallery")
    try:
        with showing_messages():
            app()
    except ReidError as error:
        sys.exit(f"Error: {error}")
    except OSError as error:
        sys.exit(f"Error: {error}. Check the path, its permissions and the free space.")
    except MemoryError:
        sys.exit(f"Error: {OUT_OF_MEMORY}")
    except ModuleNotFoundError as error:
        if error.name not in _EXTRAS:
            raise
        extra = _EXTRAS[error.name]
        sys.exit(f'Error: this needs {error.name}. In a clone of reid-fast, run: pip install ".[{extra}]"')
