"""Write the starter's data sets: train, calibration, thermal-seen and thermal-test, under OUT.

    python -m scripts.starter.data CVPR2012 M3SVD/Video/test/infrared THERMAL_SET OUT

THERMAL_SET is what scripts/thermal_set.py wrote. Each function here that is named for a kind of person makes one up,
and gives a function that takes another picture of them.
"""

import csv
from dataclasses import replace
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import typer

from reid_fast.core.files import staged
from scripts.starter.cameras import (
    HEIGHT,
    WIDTH,
    framed,
    over,
    scene,
    through_thermal_camera,
    through_visible_camera,
    to_bytes,
)
from scripts.starter.people import COLUMNS, Cloth, Figure, Outfit
from scripts.starter.tracks import read_tracks
from scripts.starter.ward import is_held_out, read_ward

TRAINING_PICTURES, CALIBRATION_PICTURES = 3, 8  # of each person
TEST_PICTURES = 5  # at most, from each end of a track
NEW_SCENE_CHANCE = 0.7
CENTRE = np.clip(1.6 - np.abs(COLUMNS - WIDTH / 2) / 20, 0, 1)  # where a person with no outline must be


def drawn(rng):
    figure = Figure.random(rng)
    return lambda: through_visible_camera(over(*framed(*figure.seen(rng), rng), scene(rng)), rng)


def drawn_in_thermal(rng):
    figure = Figure.random(rng)
    return lambda: through_thermal_camera(over(*framed(*figure.seen(rng, thermal=True), rng), _cool_scene(rng)), rng)


def photographed(rng, people, redressed=True, camera=through_visible_camera):
    crops, outfit = people[rng.integers(len(people))], Outfit.random(rng)

    def take():
        picture, alpha = (values / np.float32(255) for values in crops[rng.integers(len(crops))])
        picture, alpha = framed(outfit.worn(picture, alpha, rng) if redressed else picture, alpha, rng)
        return camera(over(picture, alpha, scene(rng)) if rng.random() < NEW_SCENE_CHANCE else picture, rng)

    return take


def tracked(rng, tracks):
    """A track has one background, which would give the person away. So warm things are added beside them."""
    track = tracks[rng.integers(len(tracks))]

    def take():
        grey = cv2.resize(track[rng.integers(len(track))].pixels, (WIDTH, HEIGHT)) / np.float32(255)
        picture, centre = framed(cv2.cvtColor(grey, cv2.COLOR_GRAY2RGB), CENTRE, rng)
        return through_thermal_camera(over(picture, centre, np.maximum(picture, _cool_scene(rng))), rng)

    return take


def _cool_scene(rng):
    return scene(rng) * rng.uniform(0.1, 0.8)


def training_rows(people, tracks):
    rng = np.random.default_rng(0)
    kinds = [
        (3400, drawn),
        (2200, partial(photographed, people=people)),
        (250, partial(photographed, people=people, redressed=False)),
        (1050, partial(tracked, tracks=[track for track in tracks if _seconds(track) >= 1])),
        (750, drawn_in_thermal),
        (350, partial(photographed, people=people, camera=through_thermal_camera)),  # as in near infrared
    ]
    for identity, kind in enumerate(kind for count, kind in kinds for _ in range(count)):
        take = kind(rng)
        for number in range(TRAINING_PICTURES):
            yield identity, number, take(), int(rng.integers(40, 95))


def _seconds(track):
    return (track[-1].frame - track[0].frame) / 30


def write_set(folder, split, rows):
    """Each row is an identity, a camera, uint8 pixels that are RGB or infrared, and a JPEG quality."""
    with staged(folder) as draft:
        (draft / "crops").mkdir(parents=True)
        with (draft / "list.csv").open("w", newline="") as file:
            table = csv.writer(file)
            table.writerow(["path", "identity", "modality", "camera", "split"])
            for number, (identity, camera, pixels, quality) in enumerate(rows):
                path, pixels = f"crops/{number:05}.jpg", np.atleast_3d(pixels)
                cv2.imwrite(str(draft / path), pixels[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, quality])
                table.writerow([path, identity, "visible" if pixels.shape[2] == 3 else "infrared", camera, split])


def calibration_rows(people, tracks):
    """Real people who were held out, and enough made-up ones to support a gallery of about a hundred.

    Strangers are most alike to one camera, so there is no made-up variety of cameras here.
    """
    rng = np.random.default_rng(1)

    def some(crops):
        return [crops[row] for row in rng.choice(len(crops), CALIBRATION_PICTURES, replace=False)]

    def in_new_clothes(crops):
        outfit = replace(Outfit.random(rng), top=Cloth.random(rng), bottom=Cloth.random(rng, trousers=True))
        return [
            to_bytes(outfit.worn(np.float32(pixels) / 255, np.float32(alpha) / 255, rng))
            for pixels, alpha in some(crops)
        ]

    def drawn_for_one_camera(thermal):
        figure, camera = Figure.random(rng), through_thermal_camera if thermal else through_visible_camera
        for _ in range(CALIBRATION_PICTURES):
            picture = over(*framed(*figure.seen(rng, thermal), rng), scene(rng) * (0.3 if thermal else 1))
            yield camera(picture, np.random.default_rng(3))

    everyone = [
        *([pixels for pixels, _ in some(crops)] for crops in people),
        *(in_new_clothes(crops) for crops in people * 4),
        *(drawn_for_one_camera(thermal=False) for _ in range(70)),
        *([crop.pixels for crop in some(track)] for track in tracks if len(track) >= CALIBRATION_PICTURES),
        *(drawn_for_one_camera(thermal=True) for _ in range(85)),
    ]
    for identity, pictures in enumerate(everyone):
        for number, pixels in enumerate(pictures):
            yield identity, number, pixels, 95


def track_end_rows(tracks):
    """The first and the last third of each track count as two cameras, so that no match is a neighbouring frame."""
    for name, track in tracks.items():
        if _seconds(track) >= 2:
            third = max(len(track) // 3, 1)
            for camera, crops in enumerate((track[:third], track[-third:])):
                for crop in crops[:: -(-third // TEST_PICTURES)]:
                    yield name, camera, crop.pixels, 100


def main(ward: Path, clips: Path, thermal_set: Path, out: Path):
    people = read_ward(ward)
    held_out = [people.pop(identity) for identity in list(people) if is_held_out(identity)]
    train, val, test = (
        read_tracks(clips, thermal_set / f"m3svd/{split}/labels.json") for split in ("train", "val", "test")
    )
    out.mkdir(parents=True)
    write_set(out / "train", "train", training_rows(list(people.values()), list(train.values())))
    write_set(out / "calibration", "test", calibration_rows(held_out, val.values()))
    write_set(out / "thermal-seen", "test", track_end_rows(train))
    write_set(out / "thermal-test", "test", track_end_rows(test))


if __name__ == "__main__":
    typer.run(main)
