import shutil

import cv2
import numpy as np
import pytest

from reid_fast import Gallery, ReidError
from reid_fast.core.types import MODALITIES
from reid_fast.data.dataset import identities_of
from reid_fast.data.fingerprints import without_training_people
from reid_fast.data.layouts import read_dataset
from reid_fast.evaluation.calibration import Embedded, calibrate_vectors
from reid_fast.formats.run import Run
from tests.doubles import ColourModel


def people(count, pictures, rng):
    vectors = rng.normal(size=(count, 1, 24)) + 0.8 * rng.normal(size=(count, pictures, 24))
    return (vectors / np.linalg.norm(vectors, axis=2, keepdims=True)).astype(np.float32)


def calibrated(count, rate):
    embedded = Embedded("visible", np.arange(count), people(count, 4, np.random.default_rng(0)))
    return calibrate_vectors([embedded], rate, {})


@pytest.mark.parametrize(("enrolled", "vectors", "rate"), [(1, 1, 0.01), (20, 4, 0.05), (50, 2, 0.1)])
def test_new_strangers_are_accepted_at_the_rate_asked_for(enrolled, vectors, rate):
    rng = np.random.default_rng(1)
    threshold = calibrated(200, rate).thresholds("visible", {"visible": np.full(enrolled, vectors)})["visible"]
    galleries = people(60 * enrolled, vectors, rng).reshape(60, -1, 24)
    achieved = ((galleries @ people(1000, 1, rng)[:, 0].T).max(axis=1) > threshold.score).mean()
    assert achieved == pytest.approx(rate, rel=0.3)
    assert 0.9 * threshold.low <= achieved <= threshold.high


def test_the_threshold_rises_with_people_and_vectors_and_fewer_people_widen_the_interval():
    def threshold(counts, held_out=200):
        return calibrated(held_out, 0.05).thresholds("visible", {"visible": np.array(counts)})["visible"]

    scores = [threshold(counts).score for counts in ([1], [4], [4] * 5, [40] * 5)]
    assert scores == sorted(set(scores))
    assert threshold([1], held_out=15).high > 1.2 * threshold([1]).high


def test_what_the_data_cannot_support_is_refused():
    with pytest.raises(ReidError, match=r"the lowest is 5.56%.* at least 24 people"):
        calibrated(10, 0.01).thresholds("visible", {"visible": np.ones(5, int)})
    with pytest.raises(ReidError, match="no infrared pictures with visible ones"):
        calibrated(10, 0.5).thresholds("infrared", {"visible": np.ones(1, int)})


def filmed(count, pictures, rng, offset=0.0):
    """People who vary in 12 of 64 directions. Another camera adds one `offset` to all of them, in a direction more."""
    vectors = np.pad(rng.normal(size=(count, 1, 12)), [(0, 0), (0, 0), (0, 52)]) + offset * np.eye(64)[-1]
    vectors = vectors + 0.2 * rng.normal(size=(count, pictures, 64))
    return (vectors / np.linalg.norm(vectors, axis=2, keepdims=True)).astype(np.float32)


@pytest.mark.parametrize(("offset", "least_recognised"), [(0, 0.9), (2, 0), (4, 0), (8, 0)])
def test_the_rate_holds_on_a_camera_that_was_not_calibrated(tmp_path, offset, least_recognised):
    rng, gallery = np.random.default_rng(0), Gallery(tmp_path / "team.db", ColourModel(dimension=64))
    gallery.set_calibration(calibrate_vectors([Embedded("visible", np.arange(100), filmed(100, 4, rng))], 0.02, {}))
    team = filmed(5, 24, rng, offset)
    for number, pictures in enumerate(team):
        gallery.add(str(number), pictures[:4], "visible")
    reasons = [best.reason for (best,) in gallery.search(filmed(2000, 1, rng, offset)[:, 0], "visible", k=1)]
    recognised = [best.accepted for (best,) in gallery.search(team[:, 4:].reshape(-1, 64), "visible", k=1)]
    assert reasons.count(None) <= 0.03 * 2000
    assert (reasons.count("unfamiliar camera") > 0.04 * 2000) == (offset > 0)
    assert np.mean(recognised) >= least_recognised


@pytest.mark.parametrize("enrolled_in", MODALITIES)
def test_an_unfamiliar_infrared_camera_gets_hardly_a_match(tmp_path, enrolled_in):
    rng, gallery = np.random.default_rng(0), Gallery(tmp_path / "team.db", ColourModel(dimension=64))
    measured = filmed(100, 8, rng)
    embedded = [Embedded(modality, np.arange(100), measured[:, k::2]) for k, modality in enumerate(MODALITIES)]
    gallery.set_calibration(calibrate_vectors(embedded, 0.02, {}))

    def accepted(offset, asked_in):
        team = filmed(10, 14, np.random.default_rng(1), offset)
        for number, pictures in enumerate(team):
            gallery.add(str(number), pictures[:4], enrolled_in)
        found = [best.accepted for (best,) in gallery.search(team[:, 4:].reshape(-1, 64), asked_in, k=1)]
        for name in gallery.names():
            gallery.remove(name)
        return np.mean(found)

    assert accepted(0, "infrared") >= 0.5
    assert accepted(1.5, "infrared") <= (0.02 if enrolled_in == "infrared" else 0.15)  # one query tells less
    if enrolled_in == "visible":  # a visible camera that is as far out is still of use
        assert accepted(1.5, "visible") >= 0.4


def people_left(folder, model):
    dataset = read_dataset(folder)
    return identities_of(without_training_people(dataset.train, dataset, model))


@pytest.mark.parametrize("kind", ["run", "bundle", "run that stores no fingerprints"])
def test_training_people_are_known_by_their_pictures_not_by_place_or_label(made, data, tmp_path, kind):
    model = made.bundle("hff", "fp16") if kind == "bundle" else made.run("hff")
    held_out, copy = Run.open(made.run("hff")).metadata.validation_identities, shutil.copytree(data, tmp_path / "moved")
    if kind.endswith("fingerprints"):
        model = shutil.copytree(model, tmp_path / "run", ignore=shutil.ignore_patterns("fingerprints.txt"))
        metadata = model / "run.json"
        metadata.write_text(metadata.read_text().replace(Run.open(model).metadata.data, "/gone"))
    assert people_left(copy, model) == held_out
    if kind.endswith("fingerprints"):
        return

    for folder in list(copy.glob("train/*/*")):
        folder.rename(folder.with_name(f"x{folder.name}"))
    assert people_left(copy, model) == [f"x{name}" for name in held_out]

    others = shutil.copytree(data, tmp_path / "others")
    for path in others.glob("train/*/*/*.png"):
        cv2.imwrite(str(path), ~cv2.imread(str(path), cv2.IMREAD_UNCHANGED))
    assert people_left(others, model) == identities_of(read_dataset(data).train)
