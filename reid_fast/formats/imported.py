"""The settings of an imported model: a re-identification network that was trained elsewhere, and came as ONNX."""

import hashlib
from collections.abc import Sequence
from typing import Annotated, Literal, NamedTuple

import numpy as np
from msgspec import Meta, Struct, json

from reid_fast.core.errors import ReidError

MIN_SIDE, MAX_SIDE = 16, 1024

Side = Annotated[int, Meta(ge=MIN_SIDE, le=MAX_SIDE)]
Channels = Literal["rgb", "bgr"]
PerChannel = tuple[float, float, float]


class Normalisation(NamedTuple):
    """A network takes (pixel - mean) / std. All three are in the order of `channels`, and pixels run from 0 to 255."""

    channels: Channels
    mean: PerChannel
    std: PerChannel

    @classmethod
    def of(
        cls, channels: Channels, scale: float, mean: Sequence[float] = (0,), std: Sequence[float] = (1,)
    ) -> "Normalisation":
        """From the figures as a training script states them.

        Args:
            channels: The order in which the network takes the colours.
            scale: The value of white before `mean` and `std` apply: 1 or 255.
            mean: What is then subtracted: one number, or one for each channel.
            std: What the result is divided by, likewise.
        """
        if scale not in (1, 255):
            raise ReidError(f"--scale is {scale:g}. Give the value of white before --mean and --std apply: 1 or 255.")
        if {len(mean), len(std)} - {1, 3} or not np.isfinite([*mean, *std]).all() or min(std) <= 0:
            raise ReidError("--mean and --std each take one number or three, such as 0.5,0.5,0.5, with --std above 0.")
        too_large, too_small = scale == 1 and max(mean) > 1, scale == 255 and 0 < max(mean) <= 1
        if too_large or too_small:
            raise ReidError(
                f"A mean of {max(mean):g} does not suit pixels from 0 to {scale:g}. "
                f"Give --scale {255 if too_large else 1}, or --mean and --std on the same scale."
            )

        def in_levels(values: Sequence[float]) -> PerChannel:
            # Rounded, so that the same figures on either scale give bundles that share their galleries.
            first, second, third = (round(float(value) * 255 / scale, 4) for value in np.broadcast_to(values, 3))
            return first, second, third

        return cls(channels, in_levels(mean), in_levels(std))


PRESETS = {
    # FeatureExtractor in torchreid/utils/feature_extractor.py.
    "torchreid": Normalisation.of("rgb", 1, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    # tools/deploy/onnx_inference.py. Its export has the mean and deviation inside.
    "fast-reid": Normalisation.of("rgb", 255),
    # The Open Model Zoo's pages for person-reidentification-retail. These normalise inside, too.
    "intel": Normalisation.of("bgr", 255),
}


class ImportedConfig(Struct, frozen=True, forbid_unknown_fields=True, tag_field="name", tag="imported"):
    """All that decides an embedding besides the ONNX file. Galleries are tied to its JSON, which must not change."""

    height: Side
    width: Side
    channels: Channels
    mean: PerChannel
    std: PerChannel
    output: str  # the name of the graph's output that is the embedding

    @property
    def size(self) -> tuple[int, int]:
        return self.height, self.width

    def checksum(self, of_file: str) -> str:
        """Of these settings together with the ONNX file, whose SHA-256 is `of_file`."""
        return hashlib.sha256(of_file.encode() + json.encode(self)).hexdigest()
