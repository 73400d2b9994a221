"""Training on unlinked tracks, against full labels and against taking each track for a person of its own.

    pytest bench/test_joining.py --benchmark --clips DIR

The tracks are made from labelled sets: a person's pictures from one camera are one track. They come with no times, so
no two are known to be different people. Each run takes some minutes.
"""

import csv
import re
from dataclasses import replace
from pathlib import Path
from statistics import mean, stdev

import pytest

import reid_fast
from bench.test_starter import halves
from reid_fast.data.dataset import identities_of, protocols_among
from reid_fast.data.layouts import read_dataset
from reid_fast.evaluation.protocols import evaluate, samples_of
from reid_fast.formats.recipe_files import load_recipe
from reid_fast.formats.run import ExtraInputs
from reid_fast.training.loop import train_or_resume

SEEDS = range(3)
FULL, UNJOINED, JOINED = "Full labels", "No joining", "**Joined**"


def write_list(samples, labels, path):
    """A CSV list of the samples with these `labels`: FULL, UNJOINED or JOINED."""
    with path.open("w", newline="") as file:
        table = csv.writer(file)
        table.writerow(["path", "track" if labels == JOINED else "identity", "modality", "camera", "split"])
        for sample in samples:
            name = sample.identity if labels == FULL else f"{sample.identity}-{sample.camera}"
            table.writerow([sample.path.resolve(), name, sample.modality, sample.camera, "train"])
    return path


def trained(samples, labels, seed, folder, settings=(), start=None):
    folder.mkdir(parents=True, exist_ok=True)
    recipe = load_recipe("edge-large", [f"seed={seed}", "validation=0", *settings])
    data = write_list(samples, labels, folder / "list.csv")
    return reid_fast.load(train_or_resume(recipe, data, folder / "run", ExtraInputs(finetune=start)).folder)


def ward_map(root, labels, seed, folder):
    dataset = read_dataset(root)
    samples = [replace(s, camera=int(re.search(r"c(\d)s", s.path.name)[1])) for s in dataset.train]
    return 100 * evaluate(trained(samples, labels, seed, folder), dataset.protocols[:1])[0].mean_ap


def pku_map(root, labels, seed, folder, in_one_camera_each=False):
    """`starter`, fine-tuned on the people who guided its design and scored on the others."""
    design, others = halves(samples_of(read_dataset(root).protocols))
    if in_one_camera_each:
        people, cameras = identities_of(design), sorted({sample.camera for sample in design})
        design = [s for s in design if s.camera == cameras[people.index(s.identity) % len(cameras)]]
    starter = str(reid_fast.load("starter").folder)
    model = trained(design, labels, seed, folder, ["model.stages=2.5", "schedule.steps=300"], starter)
    return 100 * evaluate(model, protocols_among(others))[0].mean_ap


@pytest.mark.parametrize(("name", "measure"), [("ward", ward_map), ("ward_sim", ward_map), ("pku", pku_map)])
def test_joining(name, measure, clips, tmp_path, record):
    scores = {
        labels: [measure(Path(clips) / name, labels, seed, tmp_path / f"{k}-{seed}") for seed in SEEDS]
        for k, labels in enumerate((FULL, UNJOINED, JOINED))
    }
    row = {labels: f"{mean(each):.1f} ± {stdev(each):.1f}" for labels, each in scores.items()}
    record("Unlinked tracks", {"Data": name, **row, "Share": f"{mean(scores[JOINED]) / mean(scores[FULL]):.0%}"})
    assert mean(scores[JOINED]) > mean(scores[UNJOINED])


def test_cameras_that_share_nobody(clips, tmp_path, record):
    """The worst case, in which every link is wrong."""
    scores = {
        labels: pku_map(Path(clips) / "pku", labels, 0, tmp_path / str(k), in_one_camera_each=True)
        for k, labels in enumerate((FULL, JOINED))
    }
    record("Unlinked tracks", {"Data": "pku, each person in one camera"} | {k: f"{v:.1f}" for k, v in scores.items()})
    assert scores[JOINED] > 0.9 * scores[FULL]
