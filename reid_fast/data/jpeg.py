"""A shortcut for the small, untagged JPEG files that most crops are.

Pillow and OpenCV both decode with libjpeg-turbo, and give the same pixels. Pillow takes twice as long for a crop,
and reads its header in Python, which keeps other threads from decoding meanwhile.
"""

import io
import os
import struct

import cv2
import numpy as np

from reid_fast.core.types import Pixels

_MAX_BYTES, _MAX_SIDE = 1 << 20, 4096
_START, _END = b"\xff\xd8", b"\xff\xd9"
# The markers of a header's segments.
_BASELINE_FRAME, _START_OF_SCAN = 0xFFC0, 0xFFDA
_JFIF, _COMMENT, _QUANTISATION_TABLE, _HUFFMAN_TABLE = 0xFFE0, 0xFFFE, 0xFFDB, 0xFFC4
_PLAIN_SEGMENTS = {_JFIF, _COMMENT, _QUANTISATION_TABLE, _HUFFMAN_TABLE, _BASELINE_FRAME}


def decode_plain_jpeg(path: str | os.PathLike[str]) -> Pixels | None:
    """RGB HxWx3 or grey HxW. None for any other file, such as one that is cut off or whose tags may turn it."""
    if not os.fsdecode(path).lower().endswith((".jpg", ".jpeg")):
        return None
    # pathlib and buffered files make more system calls, which add a fifth to a crop's time.
    size = os.stat(path).st_size  # noqa: PTH116
    if not 0 < size <= _MAX_BYTES:
        return None
    with io.FileIO(path) as file:
        data = file.read(size)
    if not (data.startswith(_START) and data.endswith(_END) and _has_plain_header(data)):
        return None
    pixels = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_UNCHANGED)
    return pixels if pixels is None or pixels.ndim == 2 else cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB)


def _has_plain_header(data: bytes) -> bool:
    offset = len(_START)
    try:
        while True:
            marker, length = struct.unpack_from(">HH", data, offset)
            if marker not in _PLAIN_SEGMENTS:
                return bool(marker == _START_OF_SCAN)
            if marker == _BASELINE_FRAME:
                bits, height, width, channels = struct.unpack_from(">BHHB", data, offset + 4)
                if bits != 8 or channels not in (1, 3) or max(height, width) > _MAX_SIDE:
                    return False
            offset += 2 + length
    except struct.error:  # the file ends within its header
        return False
