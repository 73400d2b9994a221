"""What `track` and `harvest` share: opening videos, finding the people in them, and stopping on a signal."""

import math
import re
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

import reid_fast
from reid_fast.cli.options import BackendChoice, ModalityName, modality_of
from reid_fast.core.errors import ReidError
from reid_fast.onboard.tracking.settings import MAX_OFFSET

if TYPE_CHECKING:
    from reid_fast.core.types import Color, Modality
    from reid_fast.embedder import Embedder
    from reid_fast.onboard.detection.detector import Detector
    from reid_fast.onboard.detection.mot import MotFile
    from reid_fast.onboard.video.camera import Camera, Summary
    from reid_fast.onboard.video.pairs import SideBySide, TwoSources
    from reid_fast.onboard.video.reader import Video

SIDE = re.compile(r"(left|right)(?::([0-9]{1,6}))?")  # as --infrared names a part of the frame


class FrameNumbers(str, Enum):
    from_1 = "from-1"
    from_0 = "from-0"
    names = "names"


DetectorFile = Annotated[
    Path | None, Option(help="Find the boxes with this ONNX detector. Default for infrared: the built-in one.")
]
Start = Annotated[
    str | None, Option(metavar="TIME", help="Begin at this time of a recording: seconds, M:SS or H:MM:SS.")
]
End = Annotated[str | None, Option(metavar="TIME", help="Stop at this time, counted from the source's first frame.")]
MinScore = Annotated[float, Option(help="The score with which a box starts a track.")]
Every = Annotated[int, Option(min=1, metavar="N", help="Detect in every Nth frame, and predict the boxes in between.")]
PersonClass = Annotated[int | None, Option(min=0, help="The detector's or MOT file's class for people.")]
FrameNumbering = Annotated[
    FrameNumbers | None, Option(help="How the MOT file numbers the frames, if that is not clear from it.")
]
Fps = Annotated[float | None, Option(help="Frames a second. Default: the source's own, or else 30.")]
InfraredDetector = Annotated[Path | None, Option(help="The thermal camera's detector. Default: the built-in one.")]
InfraredDetectorFamily = Annotated[str | None, Option(help="As --detector-family, for that detector.")]
InfraredPersonClass = Annotated[int | None, Option(min=0, help="As --person-class, for that camera.")]
ExpectedOffset = Annotated[
    float | None,
    Option(
        metavar="SECONDS",
        help=f"About how much later the thermal recording starts, if the two are over {MAX_OFFSET} seconds apart.",
    ),
]


@dataclass
class Finder:
    """Where one camera's boxes come from: a MOT file, an ONNX detector, or else the built-in thermal one."""

    detections: Path | None
    detector: Path | None
    tiles: int
    person_class: int | None
    family: str | None
    frame_numbers: FrameNumbers | None
    _mot_file: "MotFile | None" = None
    _loaded: "Detector | None" = None  # kept for the next video

    @property
    def files(self) -> list[Path]:
        return with_companions(self.detections) + with_companions(self.detector, ".data", "_data")

    def check(self, prefix: str, modality: "Modality | None", offers_thermal: bool = False) -> None:
        """Refuse options that give no source of boxes, or two. Their names begin with `prefix`."""
        either = f"Give either {prefix}detections or {prefix}detector"
        if self.detections and self.detector:
            raise ReidError(f"{either}, not both.")
        if not (self.detections or self.detector or modality == "infrared"):
            rest = ", or --modality infrared for the built-in thermal detector" if offers_thermal else ""
            raise ReidError(f"{either}{rest}. To get a detector for visible video, run: reid-fast detector")

    def read_detections(self, video: "Video", min_score: float) -> None:
        from reid_fast.onboard.detection.mot import MotFile, Numbering

        if self.detections:
            numbering: Numbering | None = self.frame_numbers.value if self.frame_numbers else None
            self._mot_file = MotFile(self.detections, self.person_class, video.source.frame_labels, numbering)
            self._mot_file.check_scores(min_score)

    def camera(
        self,
        model: "Embedder",
        backend: BackendChoice,
        modality: "Modality | None",
        color: "Color",
        every: int,
        video: "Video",
    ) -> "Camera":
        from reid_fast.onboard.video.camera import Camera, boxes_from_detector, boxes_from_file
        from reid_fast.onboard.video.cores import detector_share
        from reid_fast.runtime.onnx_network import backend_for_onnx

        if self._mot_file:
            return Camera(model, boxes_from_file(self._mot_file), modality, color, every, self._mot_file.frame_number)
        chosen = backend_for_onnx(backend.value)
        # A GPU's sessions belong to the thread that opened them.
        workers, threads = (0, None) if chosen.uses_gpu else detector_share(video, every)
        if self._loaded is None:
            self._loaded = reid_fast.Detector(
                self.detector, chosen.name, self.tiles, self.person_class, self.family, threads
            )
        detect, uploader = boxes_from_detector(self._loaded, color), chosen.uploader(model)
        return Camera(model, detect, modality, color, every, workers=workers, uploader=uploader)

    def check_length(self, summary: "Summary") -> None:
        if self._mot_file and summary.last_number:
            self._mot_file.check_length(summary.last_number)


def first_modality(option: ModalityName | None, black_hot: bool, has_two_cameras: bool) -> "Modality | None":
    """That of the only camera, if the user gave it, or that of the first of two."""
    if has_two_cameras and option == ModalityName.infrared:
        raise ReidError("With --infrared, the first source is the visible camera. Leave out --modality.")
    return "visible" if has_two_cameras else modality_of(option, black_hot)


def refuse_second_cameras_options(*values: object) -> None:
    if any(value is not None for value in values):
        raise ReidError(
            "--expected-offset and the --infrared-... options need a second camera. Give --infrared SOURCE."
        )


def open_pair(
    visible: "Video", source: str, infrared: str, offset: float, fps: float | None
) -> "TwoSources | SideBySide":
    """The two cameras' frames. The infrared video covers the visible one's range of time, at the expected `offset`."""
    from reid_fast.onboard.video.pairs import SideBySide, TwoSources

    if part := SIDE.fullmatch(infrared):
        return SideBySide(visible, "left" if part[1] == "left" else "right", int(part[2]) if part[2] else None)
    if infrared == source:
        raise ReidError(
            "Both cameras have the same source. If it shows them side by side, give --infrared left or right."
        )
    if not math.isfinite(offset) or offset >= visible.end:
        raise ReidError(f"An offset of {offset} seconds leaves no infrared frame to track. Correct --expected-offset.")
    start = max(visible.start - offset, 0) if visible.start else 0
    end = None if visible.end == math.inf else visible.end - offset
    return TwoSources(visible, reid_fast.read_video(infrared, start, end, fps))


def parse_time(text: str | None, option: str) -> float | None:
    """A time as seconds, or as the annotated video's clock shows it."""
    if text is None:
        return None
    if not re.fullmatch(r"([0-9]+(:[0-5]?[0-9]){0,2}(\.[0-9]*)?|\.[0-9]+)", text):
        raise ReidError(f"{option} {text} is not a time. Give seconds, M:SS or H:MM:SS, such as 90.5 or 1:30.5.")
    return sum(float(part) * 60**place for place, part in enumerate(reversed(text.split(":"))))


def with_companions(file: Path | None, *endings: str) -> list[Path]:
    """The file, and those beside it that belong to it."""
    return [file, *(Path(f"{file}{ending}") for ending in endings)] if file else []


@contextmanager
def stopping(stop: Callable[[], None]) -> Iterator[None]:
    """SIGTERM and Ctrl-C call `stop`, so that the frame in hand is finished and the outputs are closed."""

    def handle(number: int, _: object) -> None:
        stop()
        signal.signal(number, signal.SIG_DFL)  # a second one ends even a read that never returns

    previous = {number: signal.signal(number, handle) for number in (signal.SIGTERM, signal.SIGINT)}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
