"""`reid-fast detector`."""

import logging
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

import reid_fast
from reid_fast.cli.options import Overwrite
from reid_fast.core.errors import ReidError
from reid_fast.core.files import staged
from reid_fast.core.overwrite import check_outputs
from reid_fast.core.progress import progress

if TYPE_CHECKING:
    import onnx

    from reid_fast.core.types import Pixels
    from reid_fast.formats.bundle import Precision
    from reid_fast.onboard.detection.parity import DetectorParity

logger = logging.getLogger(__name__)

DEFAULT_MODEL = "facebook/detr-resnet-50"
SAMPLED_FRAMES = 24  # every second one calibrates, and the others check


def detector(
    name: Annotated[str, Argument(help="A DETR-style model on Hugging Face, or its folder.")] = DEFAULT_MODEL,
    out: Annotated[Path, Option(help="The ONNX file.", dir_okay=False)] = Path("detector.onnx"),
    fp16: Annotated[bool, Option("--fp16", help="Compute in fp16 on a GPU. Needs --data.")] = False,
    int8: Annotated[bool, Option("--int8", help="Quantise its convolutions. Needs --data.")] = False,
    data: Annotated[
        str | None, Option(metavar="VIDEO|DIR", help="Footage with people in it, to calibrate and check on.")
    ] = None,
    height: Annotated[
        int | None, Option(min=64, max=2048, help="Of its input. Default: the model's own, or 608.")
    ] = None,
    width: Annotated[
        int | None, Option(min=64, max=2048, help="Of its input. Default: the model's own, or 800.")
    ] = None,
    overwrite: Overwrite = False,
) -> None:
    """Download a person detector and export it for `track`. The default is under the Apache 2.0 licence."""
    if fp16 and int8:
        raise ReidError("--fp16 and --int8 are alternatives. Give one.")
    precision: Precision = "fp16" if fp16 else "int8" if int8 else "fp32"
    if data is None and precision != "fp32":
        raise ReidError(f"{precision} is checked on real people. Give a video or a folder of pictures as --data.")
    if data is not None and precision == "fp32":
        raise ReidError("--data calibrates and checks a lower precision. Add --int8 or --fp16, or leave it out.")
    video = reid_fast.read_video(data) if data is not None else None
    check_outputs([out], [Path(name), *(video.source.files if video else ())], overwrite)
    frames = []
    if video:  # before the slow export, in case it cannot be read
        from reid_fast.onboard.video.sampling import spread_frames

        frames = spread_frames(video, SAMPLED_FRAMES)

    from reid_fast.export.detector import export_detector

    model = export_detector(name, height, width)
    if video:
        model, parity = _lower_and_check(Path(name), model, frames, precision)
        logger.info(f"Parity passed: {parity}.")
    with staged(out, overwrite) as draft:
        draft.write_bytes(model.SerializeToString())
    print(out)


def _lower_and_check(
    name: Path, model: "onnx.ModelProto", frames: "list[Pixels]", precision: "Precision"
) -> "tuple[onnx.ModelProto, DetectorParity]":
    """The detector in a lower precision, once that has found the same people in frames that did not calibrate it.

    Args:
        name: For messages.
        model: As `export_detector` gives it.
        frames: With people in them.
        precision: fp16 or int8.
    """
    from reid_fast.data.preprocess import as_pixels
    from reid_fast.export.detector_precisions import checking_session, in_fp16, in_int8
    from reid_fast.onboard.detection.exported import ExportedModel
    from reid_fast.onboard.detection.parity import require_people, require_same_people

    with closing(ExportedModel(name, model, "cpu", person_class=None, family=None, threads=None)) as exact:
        pictures = [exact.prepare(*as_pixels(frame, "rgb")) for frame in frames]
        calibrating, checking = pictures[0::2], pictures[1::2]
        expected, found = [], []
        with progress(f"Checking {precision}", 2 * len(checking)) as report:
            for picture in checking:
                expected.append(exact.detect(picture))
                report(len(expected), "")
            require_people(expected, precision)
            lower = in_int8 if precision == "int8" else in_fp16
            lowered = lower(model, [exact.inputs_for(picture) for picture in calibrating])
            session = checking_session(lowered, precision)
            for picture in checking:
                found.append(exact.detect(picture, session))
                report(len(expected) + len(found), "")
    return lowered, require_same_people(expected, found, precision)
