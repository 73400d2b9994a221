import json
import os
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from reid_fast import ReidError
from reid_fast.data.dataset import Sample, hold_out, identities_of
from reid_fast.data.folders import images_under
from reid_fast.data.layouts import read_dataset
from tests.helpers import SHARED, needs_real_data
from tests.trees import summary, tree


def test_own_layout(data):
    dataset = read_dataset(data)
    assert [p.name for p in dataset.protocols] == ["infrared to visible", "visible to infrared"]
    train, query, gallery = summary(dataset)
    assert (train.total(), query.total(), gallery.total()) == (72, 15, 15)
    assert {modality for _, modality in query} == {"infrared"}


def test_own_layout_as_users_unpack_it(data, tmp_path):
    root = shutil.copytree(data, tmp_path / "Meine Fotos é" / "people")
    for path in root.rglob("0.png"):
        path.rename(path.with_name("a b ü.PNG"))
    (root / "train" / "infrared").rename(root / "train" / "Thermal")
    (root / "test" / "visible").rename(root / "test" / "VISIBLE")
    (root / "train").rename(root / "Train")
    tree(root, ".DS_Store", "Train/Thermal/Thumbs.db", "Train/Thermal/0001/._1.png", "test/notes/a.txt")
    tree(root.parent, "__MACOSX/people/._train")
    (root / "Train" / "visible" / "empty").mkdir()
    (root / "Train" / "visible" / "0001" / "loop").symlink_to(root / "Train" / "visible" / "0001")
    assert summary(read_dataset(tmp_path)) == summary(read_dataset(data))


def test_without_split_folders_nobody_trained_on_is_tested_once_the_set_has_grown(tmp_path):
    trained = set()
    for count in (4, 9, 20, 24, 50, 100):
        dataset = read_dataset(tree(tmp_path, *(f"visible/{n}/1.jpg" for n in range(count))))
        train, test = identities_of(dataset.train), identities_of(dataset.protocols[0].trials[0].query)
        assert (len(train + test), trained & set(test)) == (count, set())
        trained.update(train)
    assert 15 <= len(test) <= 35


def test_a_split_folder_given_alone_is_that_split(data):
    assert summary(read_dataset(data / "test"))[1:] == summary(read_dataset(data))[1:]
    assert (read_dataset(data / "train").train, read_dataset(data / "train").protocols) == (
        read_dataset(data).train,
        [],
    )


def test_a_name_in_both_splits_shows_in_the_protocol(tmp_path):
    dataset = read_dataset(
        tree(tmp_path, "train/visible/007/1.jpg", "test/visible/7/1.jpg", "test/visible/\udce9/1.jpg")
    )
    assert "(1 of 2 test identities are also named in training)" in dataset.protocols[0].name
    assert "".join(identities_of(dataset.protocols[0].trials[0].query)).isascii()


def test_with_one_modality_an_image_never_matches_itself(tmp_path):
    (protocol,) = read_dataset(tree(tmp_path, "test/visible/a/1.jpg", "test/visible/a/2.jpg")).protocols
    assert (protocol.rule, len({s.camera for s in protocol.trials[0].gallery})) == ("market", 2)


def pictures(root, *names, mode="RGB"):
    for name in names:
        Image.new(mode, (4, 8)).save(tree(root, name) / name)
    return root


@pytest.mark.parametrize(
    ("folder", "mode", "modality"),
    [
        ("people", "RGB", "visible"),
        ("people", "L", "infrared"),
        ("Thermal", "RGB", "infrared"),
        ("rgb", "L", "visible"),
    ],
)
def test_a_folder_for_each_identity(tmp_path, folder, mode, modality):
    root = pictures(tmp_path / folder, "train/001/1.png", "train/001/day 2/1.png", "train/bob/1.png", mode=mode)
    for given_folder in (root, root / "train", tmp_path):
        dataset = read_dataset(given_folder)
        assert [(s.identity, s.modality) for s in dataset.train] == [(n, modality) for n in ("0001", "0001", "bob")]
        assert not dataset.protocols
    pictures(root, "test/ann/1.png", "test/ann/2.png", "val/001/2.png", mode=mode)
    train, query, gallery = summary(read_dataset(root))
    assert (train.total(), query, gallery) == (3, {("ann", modality): 2}, {("ann", modality): 2})


@pytest.mark.parametrize("inside", ["", "test/"])
@pytest.mark.parametrize(("name", "cameras"), [("0007_c{}s1_1_00.png", [3, 3, 5]), ("{}.png", None)])
def test_query_and_gallery_folders(tmp_path, inside, name, cameras):
    places = [("query/7", 3), ("gallery/7", 3), ("gallery/7", 5), ("gallery/-1", 1)]
    pictures(tmp_path, "train/2/1.png", *(f"{inside}{folder}/{name.format(camera)}" for folder, camera in places))
    (protocol,) = read_dataset(tmp_path).protocols
    samples = [*protocol.trials[0].query, *protocol.trials[0].gallery]
    assert (protocol.rule, len(protocol.trials[0].query), identities_of(samples)) == ("market", 1, ["0007"])
    found = [sample.camera for sample in samples]
    assert found == cameras if cameras else len(set(found)) == 3


@pytest.mark.parametrize("order", ["{1}/{0}/{2}", "{0}/{2}/{1}"])
def test_the_modality_folder_may_be_at_any_level(data, tmp_path, order):
    for path in data.rglob("*.png"):
        tree(tmp_path, f"{order.format(*path.relative_to(data).parts)}/{path.name}")
    assert summary(read_dataset(tmp_path)) == summary(read_dataset(data))


def test_a_path_that_is_not_utf8(data, run, cli, tmp_path):
    root = shutil.copytree(data, tmp_path / os.fsdecode(b"caf\xe9"))
    for folder in root.glob("test/*/0012"):
        folder.rename(folder.with_name(os.fsdecode(b"0012\xe9")))
    for command in (("data",), ("evaluate", run, "--data")):
        assert json.loads(cli(*command, root, "--json").out) == json.loads(cli(*command, data, "--json").out)


def test_links_that_lead_nowhere_or_to_themselves_are_no_folders(tmp_path):
    tree(tmp_path, "a/1.JPG", "b.jpg/2.png")
    for name, target in (("linked", "a"), ("loop", "loop"), ("broken", "missing")):
        (tmp_path / name).symlink_to(target)
    found = [path.relative_to(tmp_path).as_posix() for path in images_under(tmp_path)]
    assert found == ["a/1.JPG", "b.jpg/2.png", "linked/1.JPG"]


def test_market_layout_drops_junk_and_keeps_distractors(tmp_path):
    gallery = [f"bounding_box_test/{name}.jpg" for name in ("-1_c1s1_1_00", "0000_c2s1_1_00", "0007_c12s1_1_00")]
    dataset = read_dataset(
        tree(tmp_path, "bounding_box_train/0002_c1s1_4_03.jpg", "query/0007_C3s1_1_00.JPG", *gallery)
    )
    trial = dataset.protocols[0].trials[0]
    assert [(s.identity, s.camera) for s in (*trial.query, *trial.gallery)] == [
        ("0007", 3),
        ("0000", 2),
        ("0007", 12),
    ]


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        ([], "is empty"),
        (["a/1.jpg", "b/1.jpg"], "no known layout"),
        (["train/visible/a/notes.txt"], "holds no images"),
        (["visible/a/1.jpg", "test/visible/b/1.jpg"], "beside train"),
        (["train/visible/1.jpg"], "has no identity"),
        (["train/1.jpg"], "has no identity"),
        (["train/visible/a/1.jpg", "train/night/a/1.jpg"], "not a modality"),
        (["bounding_box_train/holiday.jpg"], "holiday.jpg does not start"),
    ],
)
def test_unusable_folders(tmp_path, names, cause):
    with pytest.raises(ReidError, match=cause):
        read_dataset(tree(tmp_path, *names))


@given(st.sets(st.text(max_size=4), max_size=30), st.floats(0, 0.5))
def test_held_out_identities_are_apart_and_usable(names, share):
    samples = [Sample(None, name, "visible", camera) for name in names for camera in (1, 2)]
    kept, held = map(identities_of, hold_out(samples, share, "salt"))
    assert sorted(kept + held) == sorted(names)
    assert not held or min(len(held), len(kept)) >= 2
    assert held == identities_of(hold_out(samples[::-1], share, "salt")[1])


@needs_real_data
@pytest.mark.parametrize(("name", "images"), [("ward", [1050, 210, 840]), ("ward_sim", [1050, 350, 700])])
def test_real_sets(name, images):
    assert [part.total() for part in summary(read_dataset(SHARED / name))] == images
