"""Matiwan Village, or any ENVI cube with a label map: RGB blocks, each labelled with the class that fills it."""

import hashlib
import re
import tempfile
import warnings
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from reid_fast.core.errors import ReidError
from reid_fast.core.files import cached_folder, staged
from reid_fast.core.types import Pixels
from reid_fast.data.dataset import Dataset, protocols_among, with_caveat
from reid_fast.data.folders import Locator, entries
from reid_fast.data.layouts import own
from reid_fast.data.preprocess import stretch

BLOCK = 92
_MIN_PURITY = 0.75  # the share of a block that its class has to fill
_RGB_NANOMETRES = (640, 550, 470)
_ASSUMED_RANGE = (400, 1000)  # nanometres, where the header gives no wavelengths


def read(root: Path, trial: int) -> Dataset | None:
    headers = [path for path in entries(root) if path.suffix.lower() == ".hdr"]
    if not headers:
        return None
    images = [open_envi(header) for header in headers]
    cubes = [image for image in images if image.nbands >= 3]
    maps = [image for image in images if image.nbands == 1]
    if len(cubes) != 1 or len(maps) != 1:
        raise ReidError(
            f"{root} has {len(cubes)} ENVI cubes and {len(maps)} label maps. Keep exactly one of each there: "
            "the two maps of Matiwan Village number their classes differently."
        )
    if cubes[0].shape[:2] != maps[0].shape[:2]:
        raise ReidError(f"The cube is {cubes[0].shape[:2]} and the label map {maps[0].shape[:2]}. Use a matching pair.")
    files = [path.resolve() for path in (*headers, *(Path(image.filename) for image in images))]
    key = hashlib.sha256(repr([(path, path.stat().st_size, path.stat().st_mtime_ns) for path in files]).encode())
    blocks = cached_folder(f"blocks-{key.hexdigest()[:16]}", lambda folder: _cut(cubes[0], maps[0], folder))
    splits = own.read_splits(blocks) or {}
    train, test = splits.get("train", []), splits.get("test", [])
    return Dataset(blocks, "envi", train, with_caveat(protocols_among(test), "known classes, separate areas"))


def open_envi(header: Path) -> Any:
    """The image that a header describes. `spectral` is an extra, so it is imported only here."""
    from spectral import SpyException
    from spectral.io import envi

    names = [f"{header.stem}{suffix}" for suffix in ("", ".img", ".raw", ".dat", ".bsq", ".bil", ".bip")]
    data = next((path for path in map(Locator(header.parent).find, names) if path and path.is_file()), None)
    if data is None:
        raise ReidError(f"{header} has no data file beside it. Restore {header.stem}.img.")
    try:
        with warnings.catch_warnings(), tempfile.NamedTemporaryFile(suffix=".hdr") as completed:
            warnings.filterwarnings("ignore", "Parameters with non-lowercase")
            # Some cameras leave the byte order out, and spectral insists on it.
            envi.write_envi_header(completed.name, {"byte order": 0} | envi.read_envi_header(str(header)))
            image = envi.open(completed.name, str(data.resolve()))
    except (SpyException, KeyError, ValueError) as error:
        raise ReidError(f"{header} cannot be read as an ENVI header ({error}). Restore the original.") from error
    if Path(image.filename).stat().st_size < image.offset + np.prod(image.shape) * image.sample_size:
        raise ReidError(f"{image.filename} is shorter than {header.name} says. Copy it again.")
    return image


def true_color(cube: Any) -> Pixels:
    """The three bands nearest to red, green and blue, each stretched. Only these are read from the mapped file."""
    centres = np.array(cube.bands.centers or np.linspace(*_ASSUMED_RANGE, cube.nbands))
    centres = centres * 1000 if centres.max() < 100 else centres  # micrometres
    mapped = cube.open_memmap(interleave="bip")
    return np.dstack([stretch(np.nan_to_num(mapped[..., np.abs(centres - nm).argmin()])) for nm in _RGB_NANOMETRES])


def _cut(cube: Any, label_map: Any, folder: Path) -> None:
    """Each class's western blocks train and its eastern ones test, with a column of blocks left out between."""
    labels, picture = label_map.open_memmap(interleave="bip")[..., 0], true_color(cube)
    places = defaultdict(list)
    for x in range(0, labels.shape[1] - BLOCK + 1, BLOCK):
        for y in range(0, labels.shape[0] - BLOCK + 1, BLOCK):
            classes, counts = np.unique(labels[y : y + BLOCK, x : x + BLOCK], return_counts=True)
            if classes[counts.argmax()] > 0 and counts.max() >= _MIN_PURITY * BLOCK**2:
                places[int(classes[counts.argmax()])].append((x, y))
    if not places:
        raise ReidError(f"No {BLOCK}x{BLOCK} block of {label_map.filename} is mostly one class. Check the label map.")
    names = dict(enumerate(label_map.metadata.get("class names", [])))
    with staged(folder) as draft:
        for label, blocks in places.items():
            name = re.sub(r"\W+", "-", f"{label:02d} {names.get(label, '')}".strip())
            border = blocks[len(blocks) // 2][0]
            if not blocks[0][0] < border < blocks[-1][0]:
                border = labels.shape[1]  # too narrow to split, so it only trains
            for x, y in (place for place in blocks if place[0] != border):
                path = draft / ("train" if x < border else "test") / "visible" / name / f"x{x}-y{y}.png"
                path.parent.mkdir(parents=True, exist_ok=True)
                Image.fromarray(picture[y : y + BLOCK, x : x + BLOCK]).save(path)
