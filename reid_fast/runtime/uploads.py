"""Frames that are uploaded to the GPU once, for both the detector's input and the crops.

An uploaded frame is still a NumPy array, as the tracker and the outputs read its pixels on the host. Whoever can use
its copy on the GPU asks `device_copy` for it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, Protocol, get_args

import numpy as np

from reid_fast.core.types import Color, Pixels, Size
from reid_fast.data.frames import DeviceFrame, crop_layout

# OpenCV's INTER_LINEAR; Pillow's BILINEAR, which smooths a picture as it shrinks; and INTER_AREA by a whole factor.
Resampling = Literal["bilinear", "antialiased", "area"]


class Uploader(Protocol):
    def upload(self, frame: Pixels) -> Pixels:
        """The same pixels, read-only and with a copy on the GPU, which lasts as long as they or any view of them."""

    def write(self, values: "DeviceInput", address: int) -> None:
        """Make a detector's input at this address on the GPU, and wait until it is there."""


class Upload:
    """Ties dense uint8 pixels to their copy at `address`. `np.asarray` of it gives them, with this as their base."""

    def __init__(self, pixels: Pixels, address: int, uploader: Uploader) -> None:
        self.pixels, self.address, self.uploader = pixels, address, uploader
        read_only = True  # a change would not reach the copy
        self.__array_interface__ = pixels.__array_interface__ | {"data": (pixels.ctypes.data, read_only)}


def upload_of(pixels: Pixels) -> Upload | None:
    """The upload that these pixels are a view of, if any."""
    owner: Any = pixels
    while isinstance(owner, np.ndarray):
        owner = owner.base
    return owner if isinstance(owner, Upload) else None


def device_copy(pixels: Pixels) -> DeviceFrame | None:
    """Where an uploaded frame, or a view such as a tile, lies on the GPU. It is valid while `pixels` is kept."""
    upload = upload_of(pixels)
    if upload is None:
        return None
    offset = pixels.ctypes.data - upload.pixels.ctypes.data
    return DeviceFrame(upload.address + offset, pixels.shape, pixels.strides, pixels.dtype)  # an element is a byte


@dataclass(frozen=True)
class DeviceInput:
    """A detector's (1, C, H, W) input that is still to be made from an uploaded picture. A session on the GPU takes
    it in place of an array.

    Args:
        picture: An uploaded frame or a view of one, in RGB or grey.
        on_host: Makes the same input on the CPU, as its reference.
        size: The input's height and width.
        resized: The size of the picture in its top left corner.
        padding: The grey level of the rest.
        levels: (C, 256): the value that each grey level becomes, in the input's type. With one channel, it is grey.
        resampling: How the picture is resized.
        bgr: Whether three channels are in OpenCV's order.
    """

    picture: Pixels
    on_host: Callable[[], Pixels]
    size: Size
    resized: Size
    padding: int
    levels: Pixels
    resampling: Resampling
    bgr: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return 1, len(self.levels), *self.size

    def write_to(self, address: int) -> None:
        """Make it at this address on the GPU."""
        upload = upload_of(self.picture)
        assert upload
        upload.uploader.write(self, address)

    def kernel_integers(self) -> tuple[int, ...]:
        """The arguments of `kernels.detector_input` that follow its pointers."""
        channels = len(self.levels)
        color: Color = "bgr" if self.bgr and channels == 3 else "rgb"
        strides = crop_layout(self.picture.strides, "visible", color)[:4]
        resampling = get_args(Resampling).index(self.resampling)
        return channels, *self.size, *self.resized, *self.picture.shape[:2], *strides, resampling, self.padding
