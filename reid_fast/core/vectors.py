"""Arithmetic on rows of vectors."""

import numpy as np

from reid_fast.core.types import Vectors


def unit(vectors: Vectors) -> Vectors:
    """The rows at unit length. A row of zeros stays as it is."""
    return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
