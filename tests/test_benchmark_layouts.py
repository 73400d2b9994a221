"""The public sets' layouts, on generated trees: none of the sets themselves may be shipped."""

import pickle
import random
import shutil

import numpy as np
import pytest
from PIL import Image
from scipy.io import loadmat
from spectral.io import envi as spectral_envi

from reid_fast import ReidError
from reid_fast.data.dataset import identities_of
from reid_fast.data.layouts import envi, read_dataset
from reid_fast.evaluation.protocols import samples_of
from tests.helpers import SHARED, needs_real_data
from tests.trees import regdb_tree, summary, tree, write


def sysu_tree(root):
    """The real lists, with as many empty files in each test folder as the real permutations have entries."""
    shutil.copytree(SHARED / "sysu_split", root, copy_function=shutil.copyfile)
    root.chmod(0o755)
    permutations = loadmat(root / "rand_perm_cam.mat")["rand_perm_cam"][:, 0]
    for identity in map(int, (root / "exp" / "test_id.txt").read_text().split(",")):
        for camera, of_camera in enumerate(permutations, 1):
            count = of_camera[identity - 1, 0].shape[1] if identity <= len(of_camera) else 0
            tree(root, *(f"cam{camera}/{identity:04d}/{k + 1:04d}.jpg" for k in range(count)))
    return root


@needs_real_data
def test_sysu_has_the_published_sizes_and_the_official_draw(tmp_path):
    protocols = read_dataset(sysu_tree(tmp_path / "sysu")).protocols
    sizes = [{(len(t.query), len(t.gallery)) for t in p.trials} for p in protocols]
    assert sizes == [{(3803, 301)}, {(3803, 112)}, {(3803, 3010)}, {(3803, 1120)}] * 2
    assert protocols[4].name == "SYSU-MM01 all-search, single-shot, official draw"
    official = loadmat(tmp_path / "sysu" / "rand_perm_cam.mat")["rand_perm_cam"]
    for sample in protocols[4].trials[7].gallery:
        assert int(sample.path.stem) == official[sample.camera - 1, 0][int(sample.identity) - 1, 0][7, 0]


def test_sysu_draws_as_the_public_code_does_from_a_messy_copy(tmp_path):
    root = tmp_path / "download é" / "SYSU MM01"
    folders = [f"cam{camera}/{identity:04d}" for identity in (1, 2, 6, 10) for camera in (1, 2, 3, 5, 6)]
    tree(
        root, *(f"{folder}/{name}" for folder in folders for name in ("0001.jpg", "0002.JPG", "0003.jpg", "Thumbs.db"))
    )
    for name, text in (("train", "1\r\n"), ("val", "\ufeff2"), ("test", "10, 6,\r\n\r\n")):
        write(root / "exp" / f"{name}_id.txt", text)
    dataset = read_dataset(tmp_path)
    assert (dataset.layout, identities_of(dataset.train), len(dataset.protocols)) == ("sysu-mm01", ["0001", "0002"], 4)
    for number, trial in enumerate(dataset.protocols[0].trials):
        random.seed(number)
        expected = [f"cam{c}/{i:04d}/{random.choice(['0001', '0002', '0003'])}" for i in (6, 10) for c in (1, 2, 5)]
        assert [str(sample.path.relative_to(root).with_suffix("")) for sample in trial.gallery] == expected
    assert len(samples_of(dataset.protocols)) == 30
    assert dataset.protocols[0].name.endswith("(incomplete copy: 2 of 2 identities, 5 of 6 cameras)")


def test_regdb_from_windows_gives_the_clean_result(data, tmp_path):
    clean, messy = regdb_tree(tmp_path / "a", data), regdb_tree(tmp_path / "b ü", data, "\\", "\r\n\r\n")
    for path in list(messy.rglob("0.png")):
        path.rename(path.with_suffix(".PNG"))
    assert summary(read_dataset(messy, 2)) == summary(read_dataset(clean, 2))
    first, second = read_dataset(clean, 1), read_dataset(clean, 2)
    assert {s.path for s in first.train} == {s.path for s in samples_of(second.protocols)}
    assert [p.name for p in first.protocols] == ["RegDB infrared to visible", "RegDB visible to infrared"]
    (clean / "Thermal" / "0000" / "1.png").unlink()
    with pytest.raises(ReidError, match=r"line 2 of train_thermal_1\.txt"):
        read_dataset(clean)


def test_llcm(tmp_path):
    tests = [
        f"test_{m}/cam{c}/{i:04d}/{k}.jpg"
        for m, cameras in (("vis", (1, 3)), ("nir", (1,)))
        for c in cameras
        for i in (3, 8)
        for k in (1, 2)
    ]
    tree(tmp_path, "vis/0 0/0000_c06_s1_vis.jpg", "nir/0000/0000_c02_s1_nir.jpg", *tests)
    write(tmp_path / "idx" / "train_vis.txt", "vis/0 0/0000_c06_s1_vis.jpg 0\n")
    write(tmp_path / "idx" / "train_nir.txt", "nir/0000/0000_c02_s1_nir.jpg 0\n")
    write(tmp_path / "idx" / "test_id.txt", "3,8")
    dataset = read_dataset(tmp_path)
    assert [(s.modality, s.camera) for s in dataset.train] == [("visible", 6), ("infrared", 2)]
    sizes = [(p.rule, len(p.trials), len(p.trials[0].query), len(p.trials[0].gallery)) for p in dataset.protocols]
    assert sizes == [("llcm", 10, 4, 4), ("llcm", 10, 8, 2)]


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_prai_reads_its_pickle_as_data_only(tmp_path):
    names = ["00000000_0001_00000001.jpg", "12_2_7.jpg", "12_1_8.jpg", "13_1_9.jpg"]
    tree(tmp_path / "images", *names)
    partitions = {"trainval_im_names": names[:1], "test_im_names": names[1:], "test_marks": [0, 1, 1]}
    (tmp_path / "partitions.pkl").write_bytes(pickle.dumps(partitions, protocol=2))
    dataset = read_dataset(tmp_path)
    assert [(s.identity, s.camera) for s in (*dataset.train, *samples_of(dataset.protocols))] == [
        ("0000", 1),
        ("0012", 2),
        ("0012", 1),
        ("0013", 1),
    ]
    (tmp_path / "partitions.pkl").write_bytes(pickle.dumps(Touches(tmp_path / "ran")))
    with pytest.raises(ReidError, match="asks to import"):
        read_dataset(tmp_path)
    assert not (tmp_path / "ran").exists()


def village(root, interleave="bsq"):
    """Class 1, red, lies above class 2, blue; the last row of blocks has no label."""
    root.mkdir()
    labels = np.repeat(np.array([1, 2, 0], np.uint8), 92)[:, None].repeat(5 * 92 + 7, axis=1)
    wavelengths = np.linspace(0.4, 1.0, 13)
    cube = 1000 + 500 * (
        (labels == 1)[..., None] * (wavelengths > 0.6) + (labels == 2)[..., None] * (wavelengths < 0.5)
    )
    spectral_envi.save_image(
        str(root / "cube.hdr"),
        cube.astype(np.uint16),
        interleave=interleave,
        metadata={"wavelength": list(wavelengths)},
    )
    spectral_envi.save_classification(str(root / "map.hdr"), labels, class_names=["none", "rice/stubble", "water"])
    return root


@pytest.mark.parametrize("interleave", ["bsq", "bil"])
def test_an_envi_cube_becomes_blocks_by_class_from_separate_areas(tmp_path, interleave):
    dataset = read_dataset(village(tmp_path / "village", interleave))
    test = samples_of(dataset.protocols)
    assert (dataset.layout, identities_of(dataset.train)) == ("envi", ["01-rice-stubble", "02-water"])
    assert [{s.path.stem.split("-")[0] for s in part} for part in (dataset.train, test)] == [
        {"x0", "x92"},
        {"x276", "x368"},
    ]
    with Image.open(test[0].path) as red, Image.open(test[-1].path) as blue:
        assert (red.size, red.getpixel((5, 5)), blue.getpixel((5, 5))) == ((92, 92), (255, 0, 0), (0, 0, 255))


def test_unusable_envi_folders(tmp_path):
    root = village(tmp_path / "village")
    for suffix in ("hdr", "img"):
        shutil.copy(root / f"map.{suffix}", root / f"other.{suffix}")
    with pytest.raises(ReidError, match="2 label maps"):
        read_dataset(root)
    (root / "cube.img").write_bytes(b"short")
    with pytest.raises(ReidError, match="shorter"):
        read_dataset(root)


@needs_real_data
def test_a_real_cube_is_read_through_its_memory_map():
    picture = envi.true_color(envi.open_envi(SHARED / "envi" / "maize.hdr"))
    assert (picture.shape, picture.min(), picture.max()) == ((31, 43, 3), 0, 255)


ROWS = [("a 1.jpg", "007", "visible", "1"), ("b/2.jpg", "007", "infrared", "3"), ("b/é.jpg", "Ann", "visible", "1")]


def listed(root, text):
    tree(root, *(row[0] for row in ROWS))
    write(root / "list.csv", text)
    return read_dataset(root / "list.csv").train


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffPath;Identity;Modality;Camera\r\n"
        "a 1.JPG;7;RGB;1\r\n;;;\r\nb\\2.jpg;7;Thermal;3\r\nb\\é.jpg;ANN;Visible;1\r\n",
        "My crops\n\nnote\tcamera\tmodality\tidentity\tpath\n"
        '\t1\tvisible\t7.0\t"a 1.jpg"\nx\t3\tir\t7\tb/2.jpg\n\t1\tvisible\tAnn\tb/e\u0301.jpg',
        "sep=,\npath, identity, modality, camera,\n" + "".join(", ".join(row) + ",\n" for row in [*ROWS, ROWS[0]]),
    ],
)
def test_a_csv_as_people_save_it_gives_the_clean_result(tmp_path, text):
    clean = listed(tmp_path, "\n".join(map(",".join, [("path", "identity", "modality", "camera"), *ROWS])))
    assert [(s.identity, s.modality) for s in clean] == [("0007", "visible"), ("0007", "infrared"), ("ann", "visible")]
    assert listed(tmp_path, text) == clean


def test_a_csv_with_splits(tmp_path):
    listed(
        tmp_path,
        "path,identity,modality,Subset\na 1.jpg,1,visible,Gallery\nb/2.jpg,1,infrared,query\nb/é.jpg,2,visible,train",
    )
    tree(tmp_path, "visible/x/1.jpg", "notes.csv")
    assert [part.total() for part in summary(read_dataset(tmp_path))] == [1, 1, 1]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a 1.jpg,1,visible", "no header"),
        ("path,identity\na 1.jpg,1", "no column named modality"),
        ("path,identity,modality\n\na 1.jpg,,visible", "Line 3 .* no identity"),
        ("path,identity,modality\na 1.jpg,1,uv", "modality 'uv'"),
        ("path,identity,modality\nc.jpg,1,visible", "'c.jpg', which is not a file"),
        ("path,identity,modality\na 1.jpg,1,visible\na 1.jpg,2,visible", "differently from line 2"),
        ('path,identity,modality\n"a 1.jpg,1,visible', "quotes"),
    ],
)
def test_an_ambiguous_csv_names_the_cause(tmp_path, text, cause):
    with pytest.raises(ReidError, match=cause):
        listed(tmp_path, text)
