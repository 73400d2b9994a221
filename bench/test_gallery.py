"""A gallery's search against faiss's flat index, its growth to a million vectors, and its rate of false matches."""

from functools import partial

import numpy as np
import pytest

from bench.timing import peak_bytes
from reid_fast import Gallery, ReidError
from reid_fast.data.runs import validation_samples
from reid_fast.evaluation.calibration import calibrate
from reid_fast.evaluation.protocols import samples_of
from tests.doubles import ColourModel

DIMENSION, VECTORS_A_PERSON, BEST = 256, 100, 5
DRAWS, PICTURES_ENROLLED = 20, 4


def unit_vectors(rng, count):
    vectors = rng.standard_normal((count, DIMENSION), np.float32)
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


@pytest.mark.parametrize("size", [100_000, pytest.param(1_000_000, marks=pytest.mark.full)])
def test_search(tmp_path, timer, record, size):
    """faiss finds the best vectors. Ours goes on to the best people, with their names and verdicts."""
    faiss_index, rng = pytest.importorskip("faiss").IndexFlatIP(DIMENSION), np.random.default_rng(0)
    vectors, model = unit_vectors(rng, size), ColourModel(dimension=DIMENSION)
    faiss_index.add(vectors)
    gallery = Gallery(tmp_path / "large.db", model)

    def enrol_everyone():
        for person, rows in enumerate(np.split(vectors, size // VECTORS_A_PERSON)):
            gallery.add(str(person), rows, "visible")

    _, adding = timer.once("add", enrol_everyone)
    _, first_search = timer.once("first search", partial(gallery.search, vectors[0], "visible"))
    for count in (1, 20, 200):
        queries = unit_vectors(rng, count)
        ours, theirs = partial(gallery.search, queries, "visible", BEST), partial(faiss_index.search, queries, BEST)
        _, best_rows = theirs()
        assert [int(matches[0].name) for matches in ours()] == (best_rows[:, 0] // VECTORS_A_PERSON).tolist()
        times = timer.race({"reid-fast": ours, "faiss": theirs}, f"{count} queries")
        speed_up = times["faiss"]["ms"] / times["reid-fast"]["ms"]
        record("Gallery search", {"Vectors": size, "Queries": count, **times, "Speed-up": f"{speed_up:.2f}"})

    memory = peak_bytes(lambda: Gallery(gallery.path, model).search(vectors[0], "visible"))
    _, removing = timer.once("remove", partial(gallery.remove, "7"))
    row = {
        "Vectors": size,
        "Add, s": f"{adding:.2f}",
        "First search, s": f"{first_search:.2f}",
        "Remove, s": f"{removing:.2f}",
        "File, MB": gallery.path.stat().st_size // 2**20,
        "Memory, MB": memory // 2**20,
    }
    record("Gallery size", row)
    assert memory < 1.3 * vectors.nbytes


def enrol_half(gallery, samples, vectors, rng):
    """Half of the people, each with a few pictures from one camera that saw them. Returns that camera by name."""
    modality, rows_of = gallery.model.modalities[0], {}
    for row, sample in enumerate(samples):
        if sample.modality == modality:
            rows_of.setdefault(sample.identity, {}).setdefault(sample.camera, []).append(row)
    camera_of = {}
    for name in rng.permutation(list(rows_of))[: len(rows_of) // 2].tolist():
        camera_of[name] = rng.choice(list(rows_of[name]))
        gallery.add(name, vectors[rng.permutation(rows_of[name][camera_of[name]])[:PICTURES_ENROLLED]], modality)
    return camera_of


def naming_rates(gallery, samples, vectors, camera_of):
    """The share of strangers' pictures that get a name, and that of enrolled people's that get their own.

    An enrolled person's pictures from the camera that enrolled them are left out.
    """
    modality = gallery.model.modalities[-1]
    strangers, enrolled = [], []
    for sample, (best, *_) in zip(samples, gallery.search(vectors, modality), strict=True):
        if sample.modality != modality:
            continue
        if sample.identity not in camera_of:
            strangers.append(best.accepted)
        elif sample.camera != camera_of[sample.identity] or modality != gallery.model.modalities[0]:
            enrolled.append(best.accepted and best.name == sample.identity)
    return np.mean(strangers), np.mean(enrolled)


def mean_and_deviation(shares):
    return f"{np.mean(shares):.1%} ± {np.std(shares):.1%}"


@pytest.mark.parametrize("rate", [0.01, 0.1, 0.2])
def test_false_matches(subject, tmp_path, record, rate):
    """The threshold comes from the validation people, and is tried on the test people."""
    if len(subject.run.metadata.validation_identities) < 10:
        pytest.skip("needs a run that held out ten people or more")
    model, samples, vectors = subject.engine("int8"), samples_of(subject.dataset.protocols), subject.vectors("int8")
    calibration, rng = (
        calibrate(model, validation_samples(subject.run, subject.dataset), rate),
        np.random.default_rng(0),
    )
    row, draws = {"Model": subject.name, "Asked for": f"{rate:.0%}"}, []
    for draw in range(DRAWS):
        with Gallery(tmp_path / f"{draw}.db", model) as gallery:
            camera_of = enrol_half(gallery, samples, vectors, rng)
            try:
                gallery.set_calibration(calibration)
            except ReidError:
                if rate >= 0.1:  # a few dozen people are enough to measure this rate
                    raise
                record("False matches", row | {"Its 95% interval": "refused"})
                return
            draws.append(naming_rates(gallery, samples, vectors, camera_of))
            (threshold,) = gallery.thresholds(model.modalities[-1]).values()
    false_matches, recognised = zip(*draws, strict=True)
    row["Its 95% interval"] = f"{threshold.low:.1%} to {threshold.high:.1%}"
    row["Achieved"] = mean_and_deviation(false_matches)
    row["Enrolled people recognised"] = mean_and_deviation(recognised)
    record("False matches", row)
    assert np.mean(false_matches) <= 1.5 * rate
    assert np.mean(recognised) > np.mean(false_matches)  # a threshold that accepts nobody keeps any rate
