"""The colours of people's clothes, which a tracker uses beside their embeddings.

A model that matches visible pictures to infrared ones learns to ignore colour. Within one visible video, though, colour
is what tells two people of the same build apart. It plays no part in names.
"""

import numpy as np

from reid_fast.core.types import Boxes, Color, Pixels, Vectors
from reid_fast.data.frames import Frame

_STRIPES = 6
_ROWS_PER_STRIPE = 3
# Where a box is sampled, as shares of its height and width: the middle, in which there is little background.
_ROWS = (np.arange(_STRIPES * _ROWS_PER_STRIPE) + 3.5) / 24
_COLUMNS = (np.arange(4) + 2.5) / 8
_SAMPLES = _ROWS_PER_STRIPE * len(_COLUMNS)  # in a stripe
_MEAN = np.full(_SAMPLES, 1 / _SAMPLES, np.float32)  # as a product, which is faster than NumPy's mean
_CHROMA = 4  # its weight against brightness, which changes more with the light
# From red, green and blue to brightness, red against green, and yellow against blue.
_OPPONENT_COLOURS = np.array([[1 / 3, 1 / 3, 1 / 3], [1, -1, 0], [0.5, 0.5, -1]]).T * [1, _CHROMA, _CHROMA]
SIGNATURE_LENGTH = 3 * _STRIPES


def colour_signatures(frame: Frame, boxes: Boxes, color: Color = "rgb") -> Vectors | None:
    """The mean colours of each box's horizontal stripes, or None for a frame that is grey or on the GPU.

    Args:
        frame: A checked frame.
        boxes: Whole pixels inside it.
        color: Its channel order.
    """
    if not isinstance(frame, np.ndarray) or frame.ndim == 2:
        return None
    left, top, right, bottom = boxes.T[..., None]
    rows, columns = (top + _ROWS * (bottom - top)).astype(int), (left + _COLUMNS * (right - left)).astype(int)
    samples = frame[rows[:, :, None], columns[:, None, :]]
    stripes = _MEAN @ samples.reshape(len(boxes), _STRIPES, _SAMPLES, 3).astype(np.float32)
    rgb = stripes[..., ::-1] if color == "bgr" else stripes
    brightened = np.sqrt(rgb / np.iinfo(frame.dtype).max)  # most clothes are dark
    return np.asarray(brightened @ _OPPONENT_COLOURS, np.float32).reshape(len(boxes), SIGNATURE_LENGTH)


class Descriptor:
    """Joins embeddings and colour signatures, scaled so that people differ as much in the one as in the other.

    Args:
        pictures: The `drawn_figures` of one modality. Grey ones, as for infrared, leave colour out.
        embeddings: The model's, of those pictures.
    """

    def __init__(self, pictures: list[Pixels], embeddings: Vectors) -> None:
        height, width = pictures[0].shape[:2]
        whole = np.array([[0.0, 0.0, width, height]])
        each = [colour_signatures(picture, whole) for picture in pictures]
        self._usual_signature: Vectors | None = None
        self.figures = embeddings  # the pictures' descriptors
        if each[0] is not None:
            signatures = np.concatenate([signature for signature in each if signature is not None])
            self._usual_signature = signatures.mean(axis=0)
            self._scale = float(np.sqrt(embeddings.var(axis=0).sum() / signatures.var(axis=0).sum()))
            self.figures = self(embeddings, signatures)

    def __call__(self, embeddings: Vectors, signatures: Vectors | None) -> Vectors:
        """A row for each box. Without `signatures`, everyone gets the usual one, which tells nobody apart."""
        if self._usual_signature is None:
            return embeddings
        if signatures is None:
            signatures = np.tile(self._usual_signature, (len(embeddings), 1))
        return np.hstack([embeddings, self._scale * signatures])
