"""The settings that `reid-fast detector` stores in the metadata of the ONNX file that it writes."""

import msgspec

METADATA_KEY = "reid-fast"
# What models and data sets call the class for people.
PERSON_NAMES = {
    "person",
    "persons",
    "people",
    "pedestrian",
    "pedestrians",
    "human",
    "humans",
    "man",
    "woman",
    "boy",
    "girl",
}


class DetectorSettings(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """How to prepare a picture for a DETR-style detector and how to read its logits. Stored as JSON.

    Args:
        person: The number of the class for people.
        softmax: The classes compete, and the last one is "no object". Otherwise each has its own sigmoid.
        normalise: The input is normalised by ImageNet's mean and deviation. Otherwise it runs from 0 to 1.
    """

    person: int
    softmax: bool
    normalise: bool
