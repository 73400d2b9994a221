"""WARD's crops, each with the person's outline."""

from collections import defaultdict

import cv2
import numpy as np
from scipy.io import loadmat

from scripts.starter.cameras import HEIGHT, WIDTH


def ward_files(clone):
    """Each crop's identity and file. `clone` is that of iN1k1/CVPR2012."""
    return [(int(path.stem[:4]), path) for path in sorted(clone.glob("toolbox/Datasets/WARD/*.png"))]


def is_held_out(identity):
    """Whether the person is kept for the calibration."""
    return identity % 5 == 0


def read_ward(clone):
    """By identity, each crop's uint8 RGB pixels and alpha."""
    masks = loadmat(clone / "toolbox/Datasets/Masks/WARD.mat")["msk"][:, 0]
    crops = defaultdict(list)
    for (identity, path), mask in zip(ward_files(clone), masks, strict=True):
        pixels = cv2.resize(cv2.imread(str(path))[..., ::-1], (WIDTH, HEIGHT), interpolation=cv2.INTER_AREA)
        alpha = _tightened(cv2.resize(mask, (WIDTH, HEIGHT)), pixels)
        crops[identity].append((pixels, alpha))
    return crops


def _tightened(mask, pixels):
    """The published masks take in a margin of ground. It is plain, so its colour gives it away."""
    ground = np.median(pixels[mask == 0], axis=0) if (mask == 0).any() else np.zeros(3)
    unlike_ground = np.abs(cv2.blur(pixels, (3, 3)) - ground).max(axis=2) > 22
    core = cv2.erode(mask, np.ones((7, 13)), borderValue=0)
    core[HEIGHT * 6 // 10 :] = 0  # there is ground between the legs
    person = cv2.morphologyEx((mask & unlike_ground) | core, cv2.MORPH_CLOSE, np.ones((3, 3)))
    return cv2.GaussianBlur(255 * person, (3, 3), 0.8)
