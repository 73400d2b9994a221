"""From raw video to an engine with no labels, by the commands that users run; and what harvesting costs.

    pytest bench/test_harvesting.py --benchmark --clips CLIPS --pairs M3SVD/Video/test --models MODELS

The schedules are short, for two cores, and were fixed before anything was scored. No ground truth is read before that.
"""

import itertools
import os
import re
import shutil
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch

import reid_fast
from bench import mot
from bench.inputs import PETS_PEOPLE, YOLOX, given_folder
from bench.test_tracking import WAYS, figures_of
from reid_fast.core.geometry import ious
from reid_fast.core.types import MODALITIES
from reid_fast.data.dataset import Sample, identities_of
from reid_fast.data.layouts import read_dataset
from reid_fast.data.tracks import Stretch, seen_together_in, track_protocols
from reid_fast.evaluation.calibration import calibrate
from reid_fast.evaluation.protocols import evaluate, matchable, samples_of, score
from reid_fast.formats.recipe_files import load_recipe
from reid_fast.models.registry import create_network
from reid_fast.models.trained import Reference

HALVES = {"pets09": 56.7, "mot16_09": 8.7}  # seconds
SEEDS, FINETUNING_STEPS, THINNED = (0, 1, 2), 150, 2  # the last in frames a second
PAIRS = ("0111_1716", "0113_1714", "0117_1605", "0117_1620", "1230_1202")
THERMAL_STEPS = {"edge-large": 120, "hff-quick": 40}  # by recipe
PETS_FRAMES, PETS_FPS = 795, 7


class Cost(NamedTuple):
    seconds: float  # of the processor
    megabytes: float  # at the peak


def run(*arguments):
    """One command, in a process of its own. Its peak is read from /proc, as `ru_maxrss` starts at this process's."""
    before, kilobytes = os.times(), 0
    with subprocess.Popen([sys.executable, "-m", "reid_fast", *map(str, arguments)]) as process:
        while process.poll() is None:
            if peak := re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text()):
                kilobytes = int(peak[1])
            time.sleep(0.1)
    assert process.returncode == 0
    after = os.times()
    seconds = after.children_user + after.children_system - before.children_user - before.children_system
    return Cost(seconds, kilobytes / 1024)


def recognition(shots, model, same_person):
    """The mAP with which a true person's detected box finds their others, at least two seconds away."""
    samples, vectors = [], []
    for shot in shots:
        overlaps = ious(shot.truth.boxes[shot.truth.counted], shot.boxes) * (shot.scores >= 0.5)
        for person, own in zip(shot.truth.ids[shot.truth.counted], overlaps, strict=True):
            if own.max(initial=0) >= 0.5:
                name = str(int(same_person.get(person, person)))
                samples.append(Sample(Path(str(len(samples))), name, "visible", 0, "clip", shot.time))
                vectors.append(shot.vectors[model][own.argmax()])
    people = frozenset(identities_of(samples))
    (scores,) = score(track_protocols(samples, {name: people - {name} for name in people}), np.array(vectors))
    return 100 * scores.mean_ap


def test_tracking_after_learning_the_first_halves(clips, tmp_path, record):
    pytest.importorskip("trackeval")
    data, costs, models = tmp_path / "harvest", {}, {"starter": reid_fast.load("starter", "cpu")}
    for clip, half in HALVES.items():
        video, boxes = (clips / "video" / clip / name for name in ("video.mp4", "det.txt"))
        costs[f"harvest {clip}"] = run(
            "harvest", video, "--modality", "visible", "--detections", boxes, "--end", half, "--out", data
        )
    for seed in SEEDS:
        trained, bundle = tmp_path / f"run-{seed}", tmp_path / f"bundle-{seed}"
        schedule = "--steps", FINETUNING_STEPS, "--set", f"seed={seed}"
        costs["train"] = run("train", "--finetune", "starter", "--data", data, *schedule, "--out", trained)
        costs["build --int8"] = run("build", trained, "--int8", "--backend", "cpu", "--out", bundle)
        models[f"seed {seed}"] = reid_fast.load(bundle, "cpu")
    for command, cost in costs.items():
        record("From video to an engine", {"Command": command, "CPU seconds": round(cost.seconds)})

    for clip, half in HALVES.items():
        full, thinned = mot.read_clip(clips / "video" / clip, models, rate=THINNED, start=half)
        same_person = PETS_PEOPLE if clip == "pets09" else {}
        for name, model in models.items():
            row = {"Second half": f"{clip}, {name}"}
            for rate, shots in (("Full rate", full), (f"{THINNED} frames a second", thinned)):
                tracks = mot.ours(shots, name, figures_of(model), **WAYS["`track`"])
                row[rate] = "{:.1f} / {:.1f} / {:.0f}".format(*mot.score(shots, tracks, same_person))
            record("Tracking after harvesting", row | {"mAP": round(recognition(thinned, name, same_person), 1)})


@pytest.fixture(scope="module")
def folds(request, tmp_path_factory, record):
    """For each clip that can be scored from thermal to visible, the harvest with that clip as its test split."""
    pairs, models = given_folder(request, "pairs"), given_folder(request, "models")
    whole = tmp_path_factory.mktemp("m3svd") / "harvest"
    visible, infrared = ([Path(pairs, modality, f"{clip}.mp4") for clip in PAIRS] for modality in MODALITIES)
    finding = "--detector", Path(models, YOLOX), "--every", 3
    cost = run("harvest", *visible, "--infrared", *infrared, *finding, "--split", "train", "--out", whole)
    samples = read_dataset(whole).train
    in_both = set.intersection(*({s.identity for s in samples if s.modality == modality} for modality in MODALITIES))
    counts = {"Tracks": len(identities_of(samples)), "In both cameras": len(in_both), "Pictures": len(samples)}
    record("Harvesting M3SVD", {"Pairs": len(PAIRS), **counts, "CPU seconds": round(cost.seconds)})

    found = {}
    for clip in PAIRS:
        fold = shutil.copytree(whole, whole.with_name(clip))
        (fold / "test").mkdir()
        for track in list(fold.glob(f"train/{clip}-*")):
            shutil.move(track, fold / "test" / track.name)
        protocols = [p for p in read_dataset(fold).protocols if p.name.startswith("infrared to visible")]
        if protocols and matchable(protocols[0]):
            found[fold] = protocols
    return found


def record_thermal(record, name, scores):
    """`scores` has each fold's rank-1, mAP and number of queries."""
    row = {"Model": name}
    row |= {f"{fold.name} ({n} queries)": f"{100 * r:.1f} / {100 * m:.1f}" for fold, (r, m, n) in scores.items()}
    rank1, mean_ap, _ = 100 * np.mean(list(scores.values()), axis=0)
    record("Thermal to visible after harvesting", row | {"Mean": f"{rank1:.1f} / {mean_ap:.1f}"})


def figures(scores):
    return scores.rank1, scores.mean_ap, scores.queries


def test_thermal_to_visible_untrained(folds, record):
    rng, chance = np.random.default_rng(0), {}
    for fold, protocols in folds.items():
        draws = rng.standard_normal((100, len(samples_of(protocols)), 64), np.float32)
        rank1, mean_ap, queries = np.mean([figures(score(protocols, vectors)[0]) for vectors in draws], axis=0)
        chance[fold] = rank1, mean_ap, round(queries)
    record_thermal(record, "chance", chance)
    models = {"starter": reid_fast.load("starter", "cpu")}
    for recipe in THERMAL_STEPS:
        torch.manual_seed(0)  # ImageNet's weights leave the layers above the backbone random
        network = create_network(load_recipe(recipe).model, MODALITIES, pretrained=True)
        models[f"{recipe}, untrained"] = Reference(network.eval(), MODALITIES)
    for name, model in models.items():
        record_thermal(record, name, {fold: figures(evaluate(model, own)[0]) for fold, own in folds.items()})


@pytest.mark.parametrize("recipe", THERMAL_STEPS)
def test_thermal_to_visible_leaving_one_clip_out(recipe, folds, tmp_path, record):
    scores = {}
    for fold, protocols in folds.items():
        schedule = "--recipe", recipe, "--steps", THERMAL_STEPS[recipe], "--set", "validation=0"
        run("train", "--data", fold, *schedule, "--out", tmp_path / fold.name)
        scores[fold] = figures(evaluate(reid_fast.load(tmp_path / fold.name), protocols)[0])
    record_thermal(record, recipe, scores)


@pytest.mark.parametrize("name", ["ward", "pku"])
def test_six_people_filed_as_36_tracks(name, clips, record):
    """Six test people pass each camera several times, three in view at once. Five draws of them."""
    samples, counts = samples_of(read_dataset(clips / name).protocols), []
    model, cameras = reid_fast.load("starter", "cpu"), sorted({sample.camera for sample in samples})
    passes = 6 // len(cameras)
    for rng in map(np.random.default_rng, range(5)):
        people, filed, stretches = rng.permutation(identities_of(samples))[:6], [], []
        for camera, turn in itertools.product(cameras, range(passes)):
            for start, person in enumerate(rng.permutation(people)):
                own = [sample for sample in samples if (sample.identity, sample.camera) == (person, camera)]
                part = own[len(own) * turn // passes : len(own) * (turn + 1) // passes]
                track, recording = f"{camera}/{turn}/{person}", f"{camera}/{turn}"
                filed += [replace(sample, identity=track, recording=recording) for sample in part]
                stretches.append(Stretch(track, recording, camera, start, start + 3))
        counts.append(calibrate(model, filed, 0.01, seen_together_in(stretches)).people)
    record("Six people as 36 tracks", {"Data": name, "Counted as": ", ".join(map(str, counts))})
    assert max(counts) < 11  # who would support a rate of 1%


def test_memory_does_not_grow_with_the_video(clips, tmp_path, record):
    """PETS09 again and again, as one playlist."""
    (tmp_path / "clip.mp4").symlink_to((clips / "video" / "pets09" / "video.mp4").resolve())
    rows, peaks = np.loadtxt(clips / "video" / "pets09" / "det.txt", delimiter=",")[:, :7], []
    for repeats in (2, 12):
        playlist, boxes, out = (tmp_path / f"{repeats}{suffix}" for suffix in (".ffconcat", ".txt", ""))
        playlist.write_text("ffconcat version 1.0\n" + "file clip.mp4\n" * repeats)
        later = [rows + np.eye(7)[0] * k * PETS_FRAMES for k in range(repeats)]
        np.savetxt(boxes, np.concatenate(later), "%g", ",")
        cost = run("harvest", playlist, "--modality", "visible", "--detections", boxes, "--every", 3, "--out", out)
        peaks.append(cost.megabytes)
        row = {"Minutes": round(repeats * PETS_FRAMES / PETS_FPS / 60, 1), "Tracks": len(list(out.glob("train/*")))}
        record("Harvesting long videos", row | {"CPU seconds": round(cost.seconds), "Peak MB": round(cost.megabytes)})
    assert peaks[1] < 1.15 * peaks[0]
