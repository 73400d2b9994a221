"""What several benchmarks know of the real files that they are given."""

from pathlib import Path

import pytest

YOLOX = "yolox_nano_416x416.onnx"
# PETS09's ground truth renames people who leave and return. These ids show one person each (model-labelled).
PETS_PEOPLE = {19: 1, 13: 2, 11: 3, 12: 4, 9: 5, 10: 6, 14: 8, 15: 8, 18: 8}


def given_folder(request, option):
    """The folder that this option of pytest's names. Without it, the benchmark is skipped."""
    if not (folder := request.config.getoption(f"reid_{option}")):
        pytest.skip(f"needs --{option}")
    return Path(folder)
