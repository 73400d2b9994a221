"""The models that come with the package, and finding a model by its name or its folder.

A packaged model's weights never change, because galleries are tied to them. Better weights get a new name beside it.
"""

import os
from pathlib import Path

from reid_fast.formats.bundle import is_bundle
from reid_fast.formats.run import METADATA

PACKAGED = Path(__file__).parents[1] / "pretrained"


def find_model(name: str | os.PathLike[str]) -> Path:
    """A model's folder, which need not exist.

    Args:
        name: A path, or a packaged model's name such as "starter". A run or bundle of the user's own at that path wins.
    """
    folder = Path(name)
    is_bare_name = folder.parts == (folder.name,)
    is_own_model = is_bundle(folder) or (folder / METADATA).exists()
    return PACKAGED / folder if is_bare_name and not is_own_model and is_bundle(PACKAGED / folder) else folder
