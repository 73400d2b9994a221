"""Adapting to a camera with no training: what it gains, how many crops it takes, and whether names stay safe.

    pytest bench/test_adapting.py --benchmark --unseen DIR [--run RUN] [--clips DIR]

--unseen has visible people from two cameras, in the halves of test_starter.py. Everything was chosen on the design
half. A run is calibrated on the test people of its own data set.
"""

from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

import reid_fast
from bench.test_names import names_in_clip, read_clip
from bench.test_starter import DRAWS, ENROLLED, ENROLLED_PICTURES, sets  # noqa: F401
from reid_fast.data.dataset import Protocol, Trial, protocols_among
from reid_fast.data.runs import data_of
from reid_fast.embedder import Embedder
from reid_fast.evaluation.adaptation import (
    MAX_CROPS,
    MIN_PEOPLE,
    embed_with_mirrored,
    estimate_people,
    evenly_spread,
    shrunk_mean,
    statistics_of,
)
from reid_fast.evaluation.calibration import calibrate_on_dataset
from reid_fast.evaluation.protocols import samples_of, score
from reid_fast.formats.adaptation import centred
from reid_fast.formats.calibration import DEFAULT_RATE
from reid_fast.formats.run import Run
from reid_fast.runtime.adapted import AdaptedModel


class Embedded(NamedTuple):
    """One model's unadapted vectors of the --unseen pictures. The other arrays have a value for each."""

    name: str
    model: Embedder
    samples: list
    vectors: np.ndarray
    of_mirrored: np.ndarray
    people: np.ndarray
    cameras: np.ndarray
    for_design: np.ndarray

    def adapted(self, measured, method=None):
        """The vectors, each adapted by its own camera's crops among the `measured`: as `adapt` does, or by `method`."""
        result = np.empty_like(self.vectors)
        for camera in np.unique(self.cameras):
            own = self.cameras == camera
            crops = own & measured
            if method:
                result[own] = method(self.vectors[own], self.vectors[crops])
            else:
                result[own] = centred(self.vectors[own], self.mean(crops))
        return result

    def estimated_people(self, rows):
        return estimate_people(self.vectors[rows], self.of_mirrored[rows])

    def mean(self, rows):
        return shrunk_mean(self.vectors[rows], self.estimated_people(rows))

    def adapted_model(self, rows):
        return AdaptedModel(self.model, {"visible": statistics_of(self.vectors[rows], self.estimated_people(rows))})

    def figures(self, vectors, scored, other_camera_only=False):
        """Rank-1 and mAP of the `scored` pictures, each against the rest of them or against the other camera's."""
        samples = [self.samples[row] for row in np.flatnonzero(scored)]
        protocols = protocols_among(samples)
        if other_camera_only:
            first, second = ([s for s in samples if s.camera == camera] for camera in np.unique(self.cameras))
            protocols = [Protocol("", "market", [Trial(first, second), Trial(second, first)])]
        vector_of = dict(zip(self.samples, vectors, strict=True))
        (scores,) = score(protocols, np.array([vector_of[sample] for sample in samples_of(protocols)]))
        return 100 * np.array([scores.rank1, scores.mean_ap])


def cell(figures):
    return "{:.1f} / {:.1f}".format(*figures)


@pytest.fixture(scope="module")
def embedded(request, sets):  # noqa: F811
    models = {"starter": reid_fast.load("starter", "cpu")}
    for run in map(Path, request.config.getoption("reid_runs")):
        model = models[run.name] = reid_fast.load(run)
        calibration = calibrate_on_dataset(model, data_of(Run.open(run)), DEFAULT_RATE)
        model.calibration = lambda calibration=calibration: calibration
    samples, design = sets["All"], set(sets["Design half"])
    labels = [np.array(each) for each in zip(*((s.identity, s.camera, s in design) for s in samples), strict=True)]
    return [
        Embedded(name, model, samples, *embed_with_mirrored(model, [s.path for s in samples], "visible"), *labels)
        for name, model in models.items()
    ]


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def standardised(vectors, crops):
    variances = crops.var(axis=0)
    return unit((vectors - crops.mean(axis=0)) / np.sqrt(variances + 0.3 * variances.mean()))


def whitened(shrinkage):
    """ZCA whitening, with this share of the total variance added in every direction."""

    def method(vectors, crops):
        variances, axes = np.linalg.eigh(np.cov(crops.T))
        return unit((vectors - crops.mean(axis=0)) @ (axes / np.sqrt(variances + shrinkage * variances.sum())) @ axes.T)

    return method


def test_methods(embedded, record):
    """On the design half alone: ten of its people are measured, and the other nine are scored."""
    methods = {
        "None": lambda vectors, crops: vectors,
        "**Shrunk mean**": None,
        "Mean": lambda vectors, crops: centred(vectors, crops.mean(axis=0)),
        "Standardised": standardised,
        "Whitened a little": whitened(0.1),
        "Whitened more": whitened(0.01),
    }
    for each in embedded:
        rng, people = np.random.default_rng(0), np.unique(each.people[each.for_design])
        draws = [np.isin(each.people, rng.choice(people, 10, replace=False)) for _ in range(DRAWS)]
        row = {"Model": each.name}
        for name, method in methods.items():
            figures = [each.figures(each.adapted(measured, method), each.for_design & ~measured) for measured in draws]
            row[name] = cell(np.mean(figures, axis=0))
        record("Adapting: methods", row)


def test_accuracy(embedded, record):
    for each in embedded:
        everyone, others = np.ones_like(each.for_design), ~each.for_design
        first_camera = each.mean(each.for_design & (each.cameras == each.cameras[0]))
        ways = {
            "unadapted": (each.vectors, each.vectors),
            "adapted on the people scored": (each.adapted(everyone), each.adapted(others)),
            "adapted on the design half": (None, each.adapted(each.for_design)),
            "both cameras adapted as the first": (None, centred(each.vectors, first_camera)),
        }
        for way, (of_everyone, of_others) in ways.items():
            row = {
                "Model": f"{each.name}, {way}",
                "All": "" if of_everyone is None else cell(each.figures(of_everyone, everyone)),
                "Other half": cell(each.figures(of_others, others)),
                "Other half, other camera only": cell(each.figures(of_others, others, other_camera_only=True)),
            }
            record("Adapting: rank-1 / mAP", row)
        assert each.figures(each.adapted(each.for_design), others)[1] > each.figures(each.vectors, others)[1]


def test_how_many_crops(embedded, record):
    """Each camera's crops are drawn from the design half, and the other half is scored."""
    for each in embedded:
        rng, row = np.random.default_rng(0), {"Model": each.name}
        pools = [np.flatnonzero(each.for_design & (each.cameras == camera)) for camera in np.unique(each.cameras)]
        for count in (5, 10, 20, 40, 80, 150):
            figures = []
            for _ in range(DRAWS):
                rows = [rng.permutation(pool)[:count] for pool in pools]
                figures.append(each.figures(each.adapted(np.isin(range(len(each.people)), rows)), ~each.for_design))
            row[str(count)] = f"{np.mean(figures, axis=0)[1]:.1f}"
        record("Adapting: mAP by the number of crops", row)


def test_how_many_people(embedded, record):
    """Each camera sees people of its own, from the design half. Only their variety may refuse them here."""
    for each in embedded:
        rng, row = np.random.default_rng(0), {"Model": each.name}
        people = np.unique(each.people[each.for_design])
        for count in (1, 2, 3, 5, 10, len(people)):
            figures, estimates = [], []
            for _ in range(DRAWS):
                measured = [
                    (each.cameras == camera) & np.isin(each.people, rng.choice(people, count, replace=False))
                    for camera in np.unique(each.cameras)
                ]
                figures.append(each.figures(each.adapted(np.any(measured, axis=0)), ~each.for_design))
                estimates += map(each.estimated_people, measured)
            row[str(count)] = f"{np.mean(figures, axis=0)[1]:.1f} ({np.mean(np.less(estimates, MIN_PEOPLE)):.0%})"
        record("Adapting: mAP by the number of people (share refused)", row)


def naming_outcomes(each, scored, enrolling, searching, folder):
    """Ten people are enrolled from one camera, and everyone is looked for in both.

    `enrolling` and `searching` give the model to use from the enrolling camera and the searching one.
    """
    rng, outcomes, cameras = np.random.default_rng(0), defaultdict(list), np.unique(each.cameras).tolist()
    for draw in range(DRAWS):
        home, file = cameras[draw % len(cameras)], folder / f"{draw}.db"
        enrolled, is_query = rng.choice(np.unique(each.people[scored]), ENROLLED, replace=False), scored.copy()
        with reid_fast.Gallery(file, enrolling(home)) as gallery:
            for name in enrolled:
                rows = rng.permutation(np.flatnonzero((each.cameras == home) & (each.people == name)))
                rows = rows[:ENROLLED_PICTURES]
                gallery.add(str(name), gallery.model.apply_adaptation(each.vectors[rows], "visible"), "visible")
                is_query[rows] = False
        for camera in cameras:
            rows, where = is_query & (each.cameras == camera), "same camera" if camera == home else "other camera"
            with reid_fast.Gallery(file, searching(camera)) as gallery:
                found = gallery.search(gallery.model.apply_adaptation(each.vectors[rows], "visible"), "visible", 1)
            named = np.array([best.name if best.accepted else "" for (best,) in found])
            is_known = np.isin(each.people[rows], enrolled)
            outcomes[f"Named, {where}"].extend((named == each.people[rows])[is_known])
            outcomes[f"Strangers named, {where}"].extend((named != "")[~is_known])
        file.unlink()
    return {column: float(np.mean(outcomes[column])) for column in sorted(outcomes)}


@pytest.mark.parametrize("half", ["design half", "other half"])
def test_names(embedded, half, tmp_path, record):
    """The cameras are measured on the half that is not scored, and the calibration is the one that is carried over."""
    for each in embedded:
        scored = each.for_design == (half == "design half")
        first, second = (each.adapted_model(~scored & (each.cameras == camera)) for camera in np.unique(each.cameras))
        own, wrong, unadapted = [first, second], [second, first], [each.model] * 2
        ways = {
            "unadapted": (unadapted, unadapted),
            "adapted": (own, own),
            "enrolled as the other camera": (wrong, own),
            "always the wrong camera's model": (wrong, wrong),
        }
        for way, (enrolling, searching) in ways.items():
            shares = naming_outcomes(each, scored, enrolling.__getitem__, searching.__getitem__, tmp_path)
            row = {column: f"{share:.1%}" for column, share in shares.items()}
            record(f"Adapting: names, {half}", {"Model": f"{each.name}, {way}", **row})


@pytest.mark.parametrize("name", ["mot16_09", "pets09", "m3svd_steps, thermal"])
def test_names_in_clips(name, clips, tmp_path, record):
    """As in test_names.py, with the starter adapted on the clip's own clear boxes and number of people."""
    starter = reid_fast.load("starter", "cpu")
    clip = read_clip(clips / "video", name, starter)
    crops = np.array(evenly_spread(clip.vectors[clip.clear], MAX_CROPS))
    adapted = AdaptedModel(starter, {clip.modality: statistics_of(crops, len(set(clip.people[clip.clear])))})
    for way, model in (("unadapted", starter), ("adapted", adapted)):
        seen = replace(clip, vectors=model.apply_adaptation(clip.vectors, clip.modality))
        cells = names_in_clip(model, name, seen, model.calibration(), tmp_path / way)
        record("Adapting: names in clips", {"Clip": f"{name}, {way}", **cells})
