"""A gallery's search against faiss's flat index, its growth to a million vectors, and its rate of false matches."""

import time
import tracemalloc
from functools import partial

import numpy as np
import pytest

from reid_fast import Gallery, ReidError
from reid_fast.data.dataset import identities_of
from reid_fast.evaluation.calibration import calibrate
from reid_fast.evaluation.protocols import samples_of
from tests.doubles import ColourModel

WIDTH, VECTORS_EACH, K = 256, 100, 5


def unit(rng, count):
    vectors = rng.standard_normal((count, WIDTH), np.float32)
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


@pytest.mark.parametrize("size", [100_000, pytest.param(1_000_000, marks=pytest.mark.full)])
def test_search(tmp_path, timer, record, size):
    """faiss finds the best vectors. Ours goes on to the best people, with their names and verdicts."""
    flat, rng = pytest.importorskip("faiss").IndexFlatIP(WIDTH), np.random.default_rng(0)
    vectors, model = unit(rng, size), ColourModel(dimension=WIDTH)
    flat.add(vectors)
    gallery, start = Gallery(tmp_path / "large.db", model), time.perf_counter()
    for person, rows in enumerate(np.split(vectors, size // VECTORS_EACH)):
        gallery.add(str(person), rows, "visible")
    added = time.perf_counter()
    gallery.search(vectors[0], "visible")
    opened = time.perf_counter()
    for count in (1, 20, 200):
        queries = unit(rng, count)
        calls = {"reid-fast": partial(gallery.search, queries, "visible", K), "faiss": partial(flat.search, queries, K)}
        assert [int(m[0].name) for m in calls["reid-fast"]()] == (calls["faiss"]()[1][:, 0] // VECTORS_EACH).tolist()
        times = timer.race(calls, f"{count} queries")
        ratio = times["faiss"]["ms"] / times["reid-fast"]["ms"]
        record("Gallery search", {"Vectors": size, "Queries": count, **times, "Speed-up": f"{ratio:.2f}"})

    tracemalloc.start()
    Gallery(gallery.path, model).search(vectors[0], "visible")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    removing = time.perf_counter()
    gallery.remove("7")
    seconds = {"Add": added - start, "First search": opened - added, "Remove": time.perf_counter() - removing}
    sizes = {"File, MB": gallery.path.stat().st_size >> 20, "Memory, MB": peak >> 20}
    record("Gallery size", {"Vectors": size, **{f"{name}, s": f"{s:.2f}" for name, s in seconds.items()}, **sizes})
    assert peak < 1.3 * vectors.nbytes


def test_false_matches(subject, tmp_path, record):
    """The threshold comes from the validation people. Half the test people are enrolled, with four pictures from one
    camera, and the pictures from the other cameras are the queries. The halves are drawn 20 times."""
    if len(subject.run.record.validation_identities) < 10:
        pytest.skip("needs a run that held out ten people or more")
    model, samples, vectors = subject.engine("int8"), samples_of(subject.dataset.protocols), subject.vectors("int8")
    who, cameras, modalities = (np.array([getattr(s, x) for s in samples]) for x in ("identity", "camera", "modality"))
    names, rng, asked = identities_of(samples), np.random.default_rng(0), model.modalities[-1]
    for rate in (0.01, 0.1, 0.2):
        calibration, false, true = calibrate(model, subject.run.held_out(subject.dataset), rate), [], []
        row = {"Model": subject.name, "Asked for": f"{rate:.0%}"}
        for draw in range(20):
            gallery, enrolled = (
                Gallery(tmp_path / f"{rate}-{draw}.db", model),
                rng.permutation(names)[: len(names) // 2],
            )
            camera = rng.choice(cameras[modalities == model.modalities[0]])
            for name in enrolled:
                photos = rng.permutation(np.flatnonzero((who == name) & (cameras == camera)))[:4]
                gallery.add(name, vectors[photos], model.modalities[0])
            try:
                gallery.set_calibration(calibration)
            except ReidError:
                record("False matches", row | {"Its 95% interval": "refused"})
                break
            queries = np.flatnonzero((cameras != camera) & (modalities == asked))
            claims = np.array([m[0].name if m[0].accepted else "" for m in gallery.search(vectors[queries], asked)])
            known = np.isin(who[queries], enrolled)
            false.append(np.mean(claims[~known] != ""))
            true.append(np.mean(claims[known] == who[queries][known]))
        else:
            (threshold,) = gallery.thresholds(asked).values()
            row["Its 95% interval"] = f"{threshold.low:.1%} to {threshold.high:.1%}"
            row["Achieved"] = f"{np.mean(false):.1%} ± {np.std(false):.1%}"
            record("False matches", row | {"Enrolled people recognised": f"{np.mean(true):.1%} ± {np.std(true):.1%}"})
            assert np.mean(false) <= threshold.high
