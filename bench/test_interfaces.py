"""What a caller waits for around the network: opening a bundle, decoding, cropping and resizing."""

import numpy as np

import reid_fast
from bench.timing import race
from reid_fast.data.preprocess import decode, preprocess_batch
from reid_fast.evaluation.protocols import samples_of


def test_embedding_interfaces(bundles, dataset, record):
    model = reid_fast.load(bundles["fp32"], "cpu")
    modality = model.modalities[0]
    paths = [s.path for s in samples_of(dataset.protocols) if s.modality == modality]
    rng = np.random.default_rng(0)
    frame = rng.integers(256, size=(2160, 3840, 3), dtype=np.uint8)
    for count in (1, 20):
        files = paths[:count]
        arrays = [decode(path) for path in files]
        corners = rng.uniform(0, 1500, (len(files), 2))
        boxes = np.hstack([corners, corners + rng.uniform(20, 200, (len(files), 1)) * [1, 3]])
        pixels = preprocess_batch(files, model.size, [modality] * len(files))
        codes = np.zeros(len(files), np.int32)
        np.testing.assert_array_equal(model.embed(files, modality), model.embed(arrays, modality))
        calls = {
            "the network alone": lambda pixels=pixels, codes=codes: model.embed_pixels(pixels, codes),
            "embed, arrays": lambda arrays=arrays: model.embed(arrays, modality),
            "embed, files": lambda files=files: model.embed(files, modality),
            "embed_boxes, 4K frame": lambda boxes=boxes: model.embed_boxes(frame, boxes, modality),
        }
        for name, time in race(calls, seconds=2).items():
            record("Interfaces, cpu engine", images=len(files), call=name, ms=round(time["ms"], 2))
    opening = race({"load": lambda: reid_fast.load(bundles["fp32"], "cpu")}, seconds=0, min_rounds=2)["load"]
    record("Interfaces, cpu engine", images=0, call="load", ms=round(opening["ms"], 2))
