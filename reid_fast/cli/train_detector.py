"""`reid-fast train --recipe detector`: from labelled frames to a file that `--detector` takes."""

import logging
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import msgspec
import numpy as np
import onnx

from reid_fast.core.errors import ReidError
from reid_fast.core.files import staged, write_metadata
from reid_fast.core.types import Pixels
from reid_fast.data.labelled_frames import LabelledFrames, read_labelled_frames
from reid_fast.data.thermal import network_input
from reid_fast.evaluation.detection import DetectionMetrics, score_detector
from reid_fast.export.thermal import export_thermal, with_threshold_at_half
from reid_fast.formats import run as runs
from reid_fast.formats.thermal import (
    FORMAT,
    INPUT,
    METADATA,
    ONNX_FILE,
    RECIPE_NAME,
    SHIPPED,
    DetectorRecipe,
    DetectorRun,
    is_detector_run,
)
from reid_fast.models.devices import keep_freed_memory
from reid_fast.onboard.detection.detector import Detector
from reid_fast.onboard.detection.thermal import maps_agree
from reid_fast.runtime.backends.cpu.onnx_runtime import OnnxRuntimeSession
from reid_fast.training.thermal.loop import first_network, fit, load_network
from reid_fast.training.thermal.mosaics import Mosaics

logger = logging.getLogger(__name__)

_CALIBRATION_MOSAICS, _PARITY_MOSAICS = 64, 16
_LEAST_PEOPLE_FOR_A_THRESHOLD = 50  # found in the validation frames
_USUAL_THRESHOLD = 0.4  # of the network's own scores, near which the loss puts the best F1


def train_detector(
    data: Path | None, out: Path | None, overrides: list[str], finetune: Path | None, resume: bool
) -> Path:
    """Train, export and score the detector, and give its ONNX file. The arguments are those of `train`."""
    if resume and not out:
        raise ReidError("--resume needs the detector's run. Give its folder as --out.")
    folder = out or runs.new_folder(RECIPE_NAME)
    if resume and is_detector_run(folder):
        run = DetectorRun.open(folder)
        if run.recipe.changed(overrides) != run.recipe:
            raise ReidError(f"{folder} began with other settings. Leave out --set and --steps, or start a new run.")
        run = msgspec.structs.replace(run, data=str(data.resolve())) if data else run
    elif data:
        runs.refuse_to_overwrite(folder)
        start = str(finetune.resolve()) if finetune else None
        run = DetectorRun(FORMAT, DetectorRecipe().changed(overrides), str(data.resolve()), start)
        first_network(run)  # refuses a bad start before anything is written
    else:
        raise ReidError("The detector needs frames with COCO JSON or YOLO text labels. Give their folder as --data.")

    frames = read_labelled_frames(Path(run.data), [name for name in run.recipe.people.split(",") if name.strip()])
    for name, split in (("Training", frames.train), ("Validation", frames.validation)):
        logger.info(f"{name}: {len(split):,} frames with {sum(len(frame.people) for frame in split):,} people.")
    keep_freed_memory()
    with runs.exclusive(folder):
        write_metadata(folder / METADATA, run)
        if not (folder / runs.WEIGHTS).exists():
            fit(run, frames.train, folder)
        if not (folder / ONNX_FILE).exists():
            with _without_detector_notes():
                _export(folder, frames)
    return folder / ONNX_FILE


@contextmanager
def _without_detector_notes() -> Iterator[None]:
    """Opening a detector logs its file and its sessions' times, which would bury the scores."""
    levels = {each: each.level for each in map(logging.getLogger, ("reid_fast.onboard", "reid_fast.runtime"))}
    for each in levels:
        each.setLevel(logging.WARNING)
    try:
        yield
    finally:
        for each, level in levels.items():
            each.setLevel(level)


def _export(folder: Path, frames: LabelledFrames) -> None:
    """Write the ONNX file: in int8 if that agrees with fp32, and with its best threshold at a score of 0.5."""
    pictures = Mosaics(frames.train).batch(_CALIBRATION_MOSAICS, np.random.default_rng(0)).pictures
    exact, model = export_thermal(load_network(folder), pictures)
    if not _agree(exact, model, pictures):
        logger.warning("In int8 this detector gives other scores or boxes, so it is kept in fp32, which is slower.")
        model = exact

    with staged(folder / ONNX_FILE) as draft:

        def validate(threshold: float) -> DetectionMetrics:
            draft.write_bytes(with_threshold_at_half(model, threshold).SerializeToString())
            with closing(Detector(draft, "cpu")) as detector:
                return score_detector(detector, frames.validation)

        unshifted = validate(0.5)
        can_choose = unshifted.is_person.sum() >= _LEAST_PEOPLE_FOR_A_THRESHOLD
        metrics = validate(unshifted.best_threshold() if can_choose else _USUAL_THRESHOLD)
    if metrics.people and (SHIPPED / ONNX_FILE).exists():
        with closing(Detector(backend="cpu")) as built_in:
            logger.info(
                f"On the validation frames, the built-in detector has {score_detector(built_in, frames.validation)}"
            )
    logger.info(f"This one has {metrics}")


def _agree(exact: onnx.ModelProto, int8: onnx.ModelProto, pictures: Pixels) -> bool:
    """On some of the pictures, set one below the other."""
    inputs = {INPUT: network_input(pictures[:_PARITY_MOSAICS].reshape(-1, pictures.shape[-1]))}
    return maps_agree(OnnxRuntimeSession(exact).run(inputs), OnnxRuntimeSession(int8).run(inputs))
