"""The starter on cameras and clips that it has not seen, beside a run of `edge` and other people's models.

    pytest bench/test_starter.py --benchmark --unseen DIR [--thermal DIR] [--models DIR] [--run RUN]

--unseen has visible people, of whom the first, third, fifth and so on guided the starter's design. --thermal is the
`thermal-test` folder that scripts/starter/data.py writes. --models is as for test_imported.py.
"""

from functools import partial
from pathlib import Path

import numpy as np
import pytest

import reid_fast
from bench.test_imported import MODELS, Stock
from reid_fast.core.types import modality_codes
from reid_fast.data.dataset import identities_of, protocols_among
from reid_fast.data.layouts import read_dataset
from reid_fast.data.preprocess import preprocess_batch
from reid_fast.evaluation.protocols import embed_samples, samples_of, score
from reid_fast.runtime.backends.cpu.backend import ONNX_RUNTIME

ENROLLED, ENROLLED_PICTURES, DRAWS = 10, 4, 20


def halves(samples):
    """The pictures of the people who guided the starter's design, and those of the others."""
    design = set(sorted(identities_of(samples), key=lambda name: (len(name), name))[::2])
    return [s for s in samples if s.identity in design], [s for s in samples if s.identity not in design]


@pytest.fixture(scope="module")
def starter():
    return reid_fast.load("starter", "cpu")


@pytest.fixture(scope="module")
def sets(request):
    """The pictures of each test, by its name."""

    def read(option):
        folder = request.config.getoption(option)
        return samples_of(read_dataset(Path(folder), 1).protocols) if folder else []

    unseen, thermal = read("reid_unseen"), read("reid_thermal")
    if not unseen:
        pytest.skip("needs --unseen")
    design, others = halves(unseen)
    named = {
        "Design half": design,
        "Other half": others,
        "All": unseen,
        "Thermal": thermal,
    }
    return {name: samples for name, samples in named.items() if samples}


@pytest.fixture(scope="module")
def stock_models(request):
    folder = request.config.getoption("reid_models")
    files = [Path(folder) / f"{name}.onnx" for name in MODELS] if folder else []
    return {file.stem: Stock(file) for file in files if file.is_file()}


def test_accuracy(starter, sets, stock_models, request, record):
    """A model for visible pictures takes the thermal ones as grey."""

    def by_ours(model, samples):
        return model.embed(
            [s.path for s in samples],
            [s.modality if len(model.modalities) > 1 else model.modalities[0] for s in samples],
        )

    def by_stock(stock, samples):
        embed = stock.embedder(ONNX_RUNTIME, 1)
        return np.vstack([embed(stock.read(sample.path)[None]) for sample in samples])

    contenders = {"**starter**": partial(by_ours, starter)}
    contenders |= {
        Path(run).name: partial(by_ours, reid_fast.load(run)) for run in request.config.getoption("reid_runs")
    }
    contenders |= {name: partial(by_stock, stock) for name, stock in stock_models.items()}
    everyone = list(dict.fromkeys(sample for samples in sets.values() for sample in samples))
    for name, embed in contenders.items():
        vectors, row = dict(zip(everyone, embed(everyone), strict=True)), {"Model": name}
        for column, samples in sets.items():
            protocols = protocols_among(samples)
            (scores,) = score(protocols, np.array([vectors[sample] for sample in samples_of(protocols)]))
            row[column] = f"{100 * scores.rank1:.1f} / {100 * scores.mean_ap:.1f}"
        record("Starter: rank-1 / mAP", row)


def test_names(starter, sets, tmp_path, record):
    """With the packaged calibration: ten people are enrolled from one camera, and everyone is looked for in all."""
    rng = np.random.default_rng(0)
    for title, samples in sets.items():
        vectors, modality = embed_samples(starter, samples), samples[0].modality
        people, cameras = np.array([s.identity for s in samples]), np.array([s.camera for s in samples])
        outcomes = {}
        for draw in range(DRAWS):
            same_camera = cameras == rng.choice(np.unique(cameras))
            enrolled = rng.choice(np.unique(people[same_camera]), ENROLLED, replace=False)
            is_query = np.ones(len(samples), bool)
            with reid_fast.Gallery(tmp_path / f"{title}{draw}.db", starter) as gallery:
                for name in enrolled:
                    rows = rng.permutation(np.flatnonzero(same_camera & (people == name)))[:ENROLLED_PICTURES]
                    gallery.add(str(name), vectors[rows], modality)
                    is_query[rows] = False
                named = np.array(
                    [best.name if best.accepted else "" for (best,) in gallery.search(vectors, modality, 1)]
                )
            is_known = np.isin(people, enrolled)
            for where, in_view in (("same camera", same_camera), ("other camera", ~same_camera)):
                outcomes.setdefault(f"Named, {where}", []).extend((named == people)[is_known & is_query & in_view])
                outcomes.setdefault(f"Strangers named, {where}", []).extend((named != "")[~is_known & in_view])
        record("Starter: names", {"People": title, **{key: f"{np.mean(each):.1%}" for key, each in outcomes.items()}})


def test_speed(starter, subject, timer, record):
    """Beside the int8 engine of --run, or of an `edge` that is trained here."""
    samples = samples_of(subject.dataset.protocols)[:8]
    engines = {"**starter**": starter, subject.name: subject.engine("int8")}
    for batch in (1, 8):
        contenders = {}
        for name, engine in engines.items():
            modalities = engine.modalities[:1] * batch
            pixels = preprocess_batch([sample.path for sample in samples[:batch]], engine.size, modalities)
            contenders[name] = partial(engine.embed_pixels, pixels, modality_codes(modalities))
        record("Starter: ms", {"Batch": batch, **timer.race(contenders, f"batch {batch}")})
