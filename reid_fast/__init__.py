"""Person re-identification across visible and infrared cameras. Importing this loads no torch."""

import importlib
import logging
from typing import TYPE_CHECKING

from reid_fast.core.errors import ReidError

if TYPE_CHECKING:
    from reid_fast.onboard.adaptation.adapt import adapt
    from reid_fast.onboard.detection.detector import Detector
    from reid_fast.onboard.gallery.gallery import Gallery
    from reid_fast.onboard.record.recorder import Recorder
    from reid_fast.onboard.tracking.embedders import BoxEmbedder
    from reid_fast.onboard.tracking.events import Events
    from reid_fast.onboard.tracking.settings import TrackerSettings
    from reid_fast.onboard.tracking.tracker import Tracker
    from reid_fast.onboard.tracking.two_cameras.tracker import TwoCameraTracker
    from reid_fast.onboard.video.reader import read_video
    from reid_fast.runtime.load import load

__version__ = "0.5.0"
__all__ = [
    "BoxEmbedder",
    "Detector",
    "Events",
    "Gallery",
    "Recorder",
    "ReidError",
    "Tracker",
    "TrackerSettings",
    "TwoCameraTracker",
    "__version__",
    "adapt",
    "load",
    "read_video",
]

# Each of these is imported when it is first used, so that a program pays only for what it needs.
_MODULES = {
    "BoxEmbedder": "reid_fast.onboard.tracking.embedders",
    "Detector": "reid_fast.onboard.detection.detector",
    "Events": "reid_fast.onboard.tracking.events",
    "Gallery": "reid_fast.onboard.gallery.gallery",
    "Recorder": "reid_fast.onboard.record.recorder",
    "Tracker": "reid_fast.onboard.tracking.tracker",
    "TrackerSettings": "reid_fast.onboard.tracking.settings",
    "TwoCameraTracker": "reid_fast.onboard.tracking.two_cameras.tracker",
    "adapt": "reid_fast.onboard.adaptation.adapt",
    "load": "reid_fast.runtime.load",
    "read_video": "reid_fast.onboard.video.reader",
}

# The library prints nothing, unless the host program gives this logger a handler.
logging.getLogger(__name__).addHandler(logging.NullHandler())


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULES[name]), name)
