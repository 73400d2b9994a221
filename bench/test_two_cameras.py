"""Two cameras on M3SVD's five test pairs: the mapping, names in the dark, and finding people again.

    pytest bench/test_two_cameras.py --benchmark --pairs M3SVD/Video/test --models MODELS

No threshold was chosen on these clips, and neither `starter` nor the thermal detector has learnt from them.
"""

import itertools
import zlib

import numpy as np
import pytest

import reid_fast
from bench import m3svd
from bench.inputs import YOLOX, given_folder
from bench.m3svd import Scene

SCENES = [
    Scene("0111_1716", "ab", first=1, fade=55, back=125, last=151, side=-1),
    Scene("0113_1714", "abc", first=1, fade=200, back=305, last=560, side=-1),
    Scene("1230_1202", "a", first=1, fade=26, back=40, last=100),
    Scene("0117_1605", "a", first=1, fade=90, back=140, last=310),
    Scene("0117_1605", "bcd", first=300, fade=362, back=380, last=407),
    Scene("0117_1620", "ab", first=80, fade=370, back=388, last=440),
]
ZOOMS = {
    "from 1 to 1.5 in 1.5 s": lambda time: 1 + 0.5 * np.clip((time - 2) / 1.5, 0, 1),
    "from 1 to 1.5 at once": lambda time: 1.0 if time < 2 else 1.5,
}
FOUND_WITHIN = 1.0  # seconds


@pytest.fixture(scope="module")
def pairs(request):
    return given_folder(request, "pairs")


@pytest.fixture(scope="module")
def model():
    return reid_fast.load("starter", threads=1)


@pytest.fixture(scope="module")
def detect(request):
    """Each picture goes through its detector once."""
    detectors = {
        "visible": reid_fast.Detector(given_folder(request, "models") / YOLOX, threads=1),
        "infrared": reid_fast.Detector(threads=1),
    }
    found = {}

    def detected(shot):
        key = shot.modality, zlib.crc32(shot.pixels)
        if key not in found:
            found[key] = detectors[shot.modality](shot.pixels)
        return found[key]

    return detected


def follow(scene, pairs, model, detect, file, absence):
    labels, shots = m3svd.Labels(scene.clip), m3svd.shots(pairs, scene, absence=absence)
    dark = min(shot.number for shot in shots if shot.modality == "visible" and shot.number and not shot.pixels.any())
    with reid_fast.Gallery(file, model) as gallery:
        m3svd.enrol(gallery, model, scene, labels, shots, detect)
        return m3svd.follow(model, gallery, scene, labels, shots, detect, dark)


def share(count, total):
    return f"{count / total:.0%}" if total else ""


def test_names_in_the_dark(pairs, model, detect, tmp_path, record):
    outcomes = {}
    for number, scene in enumerate(SCENES):
        stays, leaves = (follow(scene, pairs, model, detect, tmp_path / f"{number}{a}.db", a) for a in (False, True))
        title = f"{scene.clip}, frames {scene.first} to {scene.last}"
        outcomes[title] = [(stays, leaves)]
        errors = [error for _, errors in stays.errors for error in errors]
        close = [time for time, errors in stays.errors if errors and max(errors) < 0.25]
        record(
            "Two cameras: the mapping",
            {
                "Clip": title,
                "Seconds to a quarter width": round(max(close[0] - stays.in_view, 0), 1) if close else "never",
                "Median error": round(float(np.median(errors)), 2) if errors else "",
                "Worst error": round(float(max(errors)), 2) if errors else "",
                "Offset found": "unknown" if stays.offset is None else round(stays.offset, 2),
            },
        )
    outcomes["All"] = list(itertools.chain(*outcomes.values()))
    for title, runs in outcomes.items():
        row = {"Clip": title, "Frames": sum(stays.names.present for stays, _ in runs)}
        row["Tracked"] = share(sum(stays.names.boxed for stays, _ in runs), row["Frames"])
        for label, way in (("Two cameras", "names"), ("Looks alone", "looks_alone"), ("Best guess", "best_guess")):
            stayed, returned = ([getattr(run[which], way) for run in runs] for which in (0, 1))
            row[f"{label}: right"] = share(sum(names.right for names in stayed), row["Frames"])
            row[f"{label}: wrong"] = sum(names.wrong for names in stayed)
            found = sum(names.found_within(FOUND_WITHIN) for names in returned)
            row[f"{label}: found again"] = f"{found} of {sum(len(names.first_present) for names in returned)}"
            row[f"{label}: wrong after"] = sum(names.wrong for names in returned)
        record("Two cameras: names", row)


def alignments(model, shots, detect):
    """Each thermal frame with the alignment after it, and the tracker."""
    tracker, found = reid_fast.TwoCameraTracker(model), []
    for shot in m3svd.in_step(shots, tracker):
        boxes, scores = detect(shot)
        tracker.update(shot.pixels, boxes, shot.modality, shot.time, scores)
        if shot.modality == "infrared":
            found.append((shot, tracker.alignment))
    return found, tracker


@pytest.mark.parametrize("zoom", ZOOMS)
@pytest.mark.parametrize("scene", [SCENES[0], SCENES[1]._replace(first=250, last=400)], ids=lambda scene: scene.clip)
def test_following_a_zoom(scene, zoom, pairs, model, detect, record):
    found, tracker = alignments(model, m3svd.shots(pairs, scene, fades=False, zoom=ZOOMS[zoom]), detect)
    labels, later = m3svd.Labels(scene.clip), [pair for pair in found if pair[0].time >= 2 - m3svd.DELAY]
    errors = [e for shot, known in later if known for e in m3svd.mapping_errors(shot, labels, scene.people, known)]
    record(
        "Two cameras: zoom",
        {
            "Zoom": f"{scene.clip}, {zoom}",
            "Aligned": share(sum(known is not None for _, known in later), len(later)),
            "Median error": round(float(np.median(errors)), 2),
            "Under a quarter width": share(np.less(errors, 0.25).sum(), len(errors)),
            "Joining, p50 and p99 ms": "{:.1f}, {:.0f}".format(*tracker.stopwatch.percentiles()["joining"]),
        },
    )


def test_unrelated_cameras_are_never_aligned(pairs, model, detect, record):
    """Each scene's visible clip against the next one's thermal clip."""
    frames = 0
    for scene, other in itertools.pairwise([*SCENES[:4], SCENES[5], SCENES[0]]):
        shots = [shot for shot in m3svd.shots(pairs, scene) if shot.modality == "visible"]
        shots += [shot for shot in m3svd.shots(pairs, other) if shot.modality == "infrared"]
        found, _ = alignments(model, shots, detect)
        assert not any(alignment for _, alignment in found), (scene.clip, other.clip)
        frames += len(found)
    record("Two cameras: unrelated clips", {"Pairs": 5, "Thermal frames": frames, "Aligned": 0})
