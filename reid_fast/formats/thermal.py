"""The thermal person detector as it is stored: its recipe, its run's folder, and what its ONNX file means."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from reid_fast.core.errors import ReidError
from reid_fast.core.files import read_metadata
from reid_fast.formats.recipe_files import parse_override

FORMAT = 1  # of the run's metadata and of the ONNX file
RECIPE_NAME = "detector"
METADATA = "detector.json"
ONNX_FILE = "detector.onnx"
SHIPPED = Path(__file__).parents[1] / "pretrained" / "detector"

# The ONNX file has this metadata entry, whose value is its format.
FORMAT_KEY = "reid-fast-thermal"
# Its input is (1, 1, H, W) grey levels from 0 to 255, with sides that are multiples of SIDE_MULTIPLE. Its output is
# (1, 20, H / 8, W / 8): for each of a cell's 2 x 2 points, the five VALUES, in the order of torch's PixelShuffle.
INPUT, OUTPUT = "frame", "maps"
SIDE_MULTIPLE = 32
POINT_SPACING = 4  # in pixels
VALUES = ("logit", "x", "y", "log_width", "log_height")  # x and y lead to the centre, in widths and heights
SIZE_UNIT = 16  # the pixels that a width or height of 1 stands for
# The network learns people whose longer side is up to this many pixels. Larger ones are found in a reduced frame.
LARGEST_PERSON = 128


class DetectorRecipe(Struct, frozen=True, forbid_unknown_fields=True):
    """Everything that decides a detector's run, apart from its data. The defaults fine-tune the shipped weights.

    Args:
        seed: For the first weights and the augmentation.
        pretrained: Whether to start from the shipped weights. Otherwise they are random.
        steps: The length of the run.
        batch: The mosaics in a step. Each shows parts of four frames.
        lr: The highest learning rate.
        inverted: The share of the training pictures in which hot is made dark. More finds people who are cooler than
            the ground, and takes more cold things for people.
        precision: "mixed" takes bf16 where the hardware has it.
        people: The classes that are people, by name or number, with commas between. By default, the usual names.
    """

    seed: Annotated[int, Meta(ge=0, le=2**32)] = 0
    pretrained: bool = True
    steps: Annotated[int, Meta(ge=1)] = 2000
    batch: Annotated[int, Meta(ge=1, le=256)] = 6
    lr: Annotated[float, Meta(gt=0, le=1)] = 5e-4
    inverted: Annotated[float, Meta(ge=0, le=1)] = 0.03
    precision: Literal["mixed", "fp32"] = "mixed"
    people: str = ""

    def changed(self, overrides: Sequence[str]) -> "DetectorRecipe":
        """With `overrides`, such as "lr=1e-3"."""
        settings = msgspec.structs.asdict(self) | dict(map(parse_override, overrides))
        try:
            return msgspec.convert(settings, DetectorRecipe, strict=False)
        except (msgspec.ValidationError, UnicodeEncodeError) as error:
            keys = ", ".join(self.__struct_fields__)
            raise ReidError(f"The detector's recipe has a bad setting ({error}). Its keys are: {keys}.") from error


class DetectorRun(Struct, frozen=True):
    """The contents of detector.json in a run's folder.

    Args:
        format: Its version.
        recipe: The settings.
        data: The folder of labelled frames.
        finetune: The run whose weights were the start, in place of those that the recipe names.
    """

    format: int
    recipe: DetectorRecipe
    data: str
    finetune: str | None = None

    @classmethod
    def open(cls, folder: Path) -> "DetectorRun":
        """Read the metadata in `folder`."""
        return read_metadata(folder / METADATA, cls, FORMAT, "Train the detector again.")


def is_detector_run(folder: Path | None) -> bool:
    return folder is not None and (folder / METADATA).is_file()
