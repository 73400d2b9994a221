"""A frame that is uploaded once, for the detector's input and the crops."""

import gc
import weakref

import cv2
import numpy as np
import pytest

import reid_fast
from reid_fast.formats.bundle import Bundle
from reid_fast.runtime.backends.tensorrt.uploader import FrameUploader
from reid_fast.runtime.uploads import DeviceInput, Upload, device_copy, upload_of

FRAME = np.random.default_rng(0).integers(256, size=(90, 120, 3), dtype=np.uint8)


def test_views_of_an_uploaded_frame_find_and_keep_its_copy_and_nothing_else_does():
    frame = np.asarray(Upload(FRAME, 5000, uploader=None))
    np.testing.assert_array_equal(frame, FRAME)
    tile, upload = frame[2:, 10:][:40, :30], weakref.ref(upload_of(frame))
    copy = device_copy(tile)
    assert (copy.pointer, copy.shape, copy.steps) == (5000 + 2 * 360 + 10 * 3, (40, 30, 3), (360, 3, 1))
    assert [device_copy(pixels) for pixels in (FRAME, frame.copy(), 255 - frame)] == [None] * 3
    with pytest.raises(ValueError, match="read-only"):
        tile[0, 0] = 0
    del frame
    gc.collect()
    assert upload() is not None
    del tile
    assert upload() is None


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_on_a_gpu_the_detector_s_input_and_the_crops_come_from_one_upload(bundles, dtype, caplog):
    import torch

    pytest.importorskip("cuda.bindings")
    frame = FrameUploader(Bundle.open(bundles["fp32"])).upload(FRAME)
    assert device_copy(frame)

    expected = np.pad(cv2.resize(FRAME, (64, 48)), [(0, 16), (0, 0), (0, 0)]).transpose(2, 0, 1)[None].astype(dtype)
    levels = np.tile(np.arange(256, dtype=dtype), (3, 1))
    made = torch.from_numpy(np.full_like(expected, np.nan, order="C")).cuda()
    torch.cuda.synchronize()
    DeviceInput(frame, lambda: expected, (64, 64), (48, 64), 0, levels, "bilinear").write_to(made.data_ptr())
    np.testing.assert_allclose(made.cpu().numpy(), expected, atol=1)
    assert "wrongly" not in caplog.text

    boxes = [[k, 2 * k, 30 + 4 * k, 85] for k in range(10)]
    with reid_fast.load(bundles["fp32"], "cuda") as model:
        vectors = model.embed_boxes(frame, boxes, "visible")
        np.testing.assert_allclose(vectors, model.embed_boxes(FRAME, boxes, "visible"), atol=1e-6)
