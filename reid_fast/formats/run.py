"""A run's folder: what it holds, and how it is created and found."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

import msgspec

from reid_fast.core.errors import ReidError
from reid_fast.core.files import locked, read_metadata, staged, write_metadata
from reid_fast.core.types import Modality
from reid_fast.formats.recipe import Recipe
from reid_fast.formats.recipe_files import load_recipe

FORMAT = 1
RUNS = Path("runs")
METADATA = "run.json"
RECIPE = "recipe.toml"
METRICS = "metrics.jsonl"
EVENTS = "events.out.tfevents.0"
WEIGHTS = "weights.safetensors"
STATE = "state.safetensors"  # the checkpoint of an unfinished run
FINGERPRINTS = "fingerprints.txt"  # of training pictures, in a run and in its bundles
FILES = (METADATA, RECIPE, METRICS, EVENTS, WEIGHTS, STATE, FINGERPRINTS)


class ExtraInputs(msgspec.Struct, frozen=True):
    """The folders that a run learns from besides its data set."""

    teacher: str | None = None  # a run or bundle to distil
    unlabelled: str | None = None  # crops of anyone, for the teacher to embed
    finetune: str | None = None  # a run or bundle whose weights are the start

    def moved_to(self, new: "ExtraInputs") -> "ExtraInputs":
        """The same inputs, at the `new` paths where any are given."""
        return ExtraInputs(
            new.teacher or self.teacher, new.unlabelled or self.unlabelled, new.finetune or self.finetune
        )


NO_EXTRA_INPUTS = ExtraInputs()


class RunMetadata(msgspec.Struct, frozen=True):
    """The contents of run.json."""

    format: int
    data: str | None  # None stands for the generated set
    data_digest: str  # of the training list, so that --resume notices other data
    modalities: list[Modality]
    validation_identities: list[str]
    extra_inputs: ExtraInputs = msgspec.field(default=NO_EXTRA_INPUTS, name="aids")


@dataclass(frozen=True)
class Run:
    """A run's folder and settings, whether or not its training has finished."""

    folder: Path
    metadata: RunMetadata
    recipe: Recipe

    @classmethod
    def open(cls, folder: Path) -> "Run":
        """Read the run in `folder`."""
        if not folder.is_dir():
            raise ReidError(f"There is no folder {folder}. Give the folder of a run.")
        for name in (METADATA, RECIPE):
            if not (folder / name).is_file():
                raise ReidError(f"{folder} is not a whole run: it has no {name}. Give a folder that train wrote.")
        metadata = read_metadata(folder / METADATA, RunMetadata, FORMAT, "Copy the run again, or retrain.")
        return cls(folder, metadata, load_recipe(folder / RECIPE))

    def save(self) -> None:
        """The recipe comes last, so that a folder which has it has the rest."""
        (self.folder / RECIPE).unlink(missing_ok=True)
        write_metadata(self.folder / METADATA, self.metadata)
        with staged(self.folder / RECIPE) as draft:
            draft.write_bytes(msgspec.toml.encode(self.recipe))

    @property
    def weights(self) -> Path:
        """The trained network's file. Raises if training has not finished."""
        if not (self.folder / WEIGHTS).is_file():
            raise ReidError(
                f"{self.folder} has no {WEIGHTS}, so its training has not finished. "
                f"Finish it with: reid-fast train --resume --out {self.folder}"
            )
        return self.folder / WEIGHTS


def has_started(folder: Path) -> bool:
    """Whether `folder` holds a run that can be opened."""
    return (folder / METADATA).is_file() and (folder / RECIPE).is_file()


def new_folder(recipe_name: str) -> Path:
    """The default folder for a run that starts now. `recipe_name` may be a file's path."""
    return RUNS / f"{Path(recipe_name).name.removesuffix('.toml')}-{datetime.now():%Y%m%d-%H%M%S}"


def newest_run(finished: bool) -> Path:
    """The run under ./runs that finished last or, with `finished=False`, that started last."""
    marks = list(RUNS.glob(f"*/{WEIGHTS if finished else METADATA}"))
    if not marks:
        kind = "finished run" if finished else "run"
        raise ReidError(f"There is no {kind} under {RUNS.resolve()}. Name the run's folder, or train first.")
    return max(marks, key=lambda path: path.stat().st_mtime_ns).parent


def refuse_to_overwrite(folder: Path) -> None:
    """A new run may take an empty folder, or that of a run which failed before it saved anything."""
    names = {path.name for path in folder.iterdir() if not path.name.startswith(".")} if folder.exists() else set()
    if names & {WEIGHTS, STATE}:
        raise ReidError(f"{folder} already holds a run. Choose another --out, or continue it with --resume.")
    is_failed_run = METADATA in names and names <= set(FILES)
    if names and not is_failed_run:
        raise ReidError(f"{folder} holds other files. Choose a new or empty folder for --out.")


@contextmanager
def exclusive(folder: Path) -> Iterator[None]:
    """Keep a second process from training into the same folder. The lock ends with the process."""
    with ExitStack() as stack:
        try:
            stack.enter_context(locked(folder / ".lock", wait=False))
        except BlockingIOError as error:
            raise ReidError(f"Another process is training into {folder}. Choose another --out.") from error
        yield
