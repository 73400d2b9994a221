"""Use the `tensorrt` back end as a program would, and compare it with the `cpu` one.

embed.py BUNDLE cuda-bindings|pycuda
"""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import driver
import numpy as np

import reid_fast
from reid_fast.runtime.backends import BACKENDS
from reid_fast.runtime.backends.tensorrt.device import adapter
from reid_fast.runtime.uploads import DeviceInput, device_copy

on_pycuda = sys.argv[2] == "pycuda"
if on_pycuda:
    sys.modules["cuda"] = None
    flags = sys.getdlopenflags()
    sys.setdlopenflags(os.RTLD_LAZY)  # the stand-in has only the calls that are used
    __import__("pycuda.driver")
    sys.setdlopenflags(flags)
assert adapter() == sys.argv[2]

frame = np.random.default_rng(0).integers(256, size=(90, 120, 3), dtype=np.uint8)
tinted = (frame[..., :1] * [1, 0.8, 0.9]).astype(np.uint8)  # as infrared, many colours would be refused
boxes = [[k, 2 * k, 30 + 4 * k, 85] for k in range(10)] + [[500, 0, 600, 9]]
cpu = reid_fast.load(sys.argv[1], "cpu")


def check_uploads(model):
    """One copy of a frame serves the crops and a detector's input, which the CPU makes if the kernel's is wrong."""
    uploader = BACKENDS["tensorrt"].uploader(model)
    uploaded, before = uploader.upload(frame), driver.counter("bytes_uploaded")
    vectors = model.embed_boxes(uploaded[5:], boxes[:1], "visible")
    np.testing.assert_allclose(vectors, cpu.embed_boxes(frame[5:], boxes[:1], "visible"), atol=5e-3)
    assert driver.counter("bytes_uploaded") - before < 100

    for dtype, error in (("float32", 0), ("float16", 0), ("float32", 3)):
        tile = uploaded[3:12, 7 : 20 + error]
        expected = tile.transpose(2, 0, 1)[None].astype(dtype) + error
        size, levels = tile.shape[:2], np.tile(np.arange(256, dtype=dtype), (3, 1))
        values = DeviceInput(tile, expected.copy, size, size, 0, levels, "bilinear")
        for is_first in (True, False):
            made = np.zeros(values.shape, dtype)
            driver.launched.clear()
            values.write_to(made.ctypes.data)
            np.testing.assert_array_equal(made, expected)
            assert bool(driver.launched) == (is_first or not error)
    assert device_copy(uploader.upload(frame)) is None


with reid_fast.load(sys.argv[1]) as model:
    assert model.backend == "tensorrt"
    crops = [tinted[k:, k:] for k in range(19)]
    with ThreadPoolExecutor(3) as pool:
        for vectors in pool.map(lambda count: model.embed(crops[:count], "infrared"), [19, 1, 3, 8, 1]):
            np.testing.assert_allclose(vectors, cpu.embed(crops[: len(vectors)], "infrared"), atol=1e-4)
    assert (driver.counter("graph_launches") >= 7) != on_pycuda  # pycuda has no graphs

    expected = cpu.embed_boxes(frame, boxes, "visible", "bgr")
    on_device = SimpleNamespace(__cuda_array_interface__=frame.__array_interface__)
    for source in (frame, on_device):
        np.testing.assert_allclose(model.embed_boxes(source, boxes, "visible", "bgr"), expected, atol=5e-3)
    counts = frame[..., 0].astype(np.uint16) * 9 + 5000
    for source in (tinted, counts, SimpleNamespace(__cuda_array_interface__=counts.__array_interface__)):
        expected = cpu.embed_boxes(tinted if source is tinted else counts, boxes[8:], "infrared", "black-hot")
        np.testing.assert_allclose(model.embed_boxes(source, boxes[8:], "infrared", "black-hot"), expected, atol=5e-3)
    check_uploads(model)
    assert driver.counter("live") > 0
assert driver.counter("live") == int(on_pycuda)  # the pycuda adapter keeps its one reference to the context
