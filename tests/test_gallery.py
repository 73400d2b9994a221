import json
import shutil
import sqlite3
import subprocess
import sys
import unicodedata
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from reid_fast import Gallery, ReidError
from reid_fast.onboard.gallery.names import canonical_name
from reid_fast.onboard.gallery.snapshot import Snapshot, VectorIndex
from tests.doubles import ColourModel, calibration, patch
from tests.helpers import ROOT, environment, python

RED, GREEN, BLUE = np.eye(3)


@pytest.fixture
def gallery(tmp_path):
    with Gallery(tmp_path / "team.db", ColourModel()) as gallery:
        gallery.add("red", [RED, [1, 0.2, 0]], "visible")
        gallery.add("green", 5 * GREEN, "infrared")
        yield gallery


def test_search_gives_each_person_once_and_accepts_nobody_without_a_threshold(gallery):
    near_red, nobody = gallery.search([[2, 0.4, 0], [0, 0, 0]], "infrared", k=5)
    assert [(m.name, round(m.score, 3), m.accepted) for m in near_red] == [("red", 1, False), ("green", 0.196, False)]
    assert (nobody, gallery.search([], "visible"), gallery.names()) == ([], [], ["green", "red"])
    gallery.set_calibration(calibration())
    assert [m.accepted for m in gallery.search(RED, "visible")[0]] == [True, False]


@settings(max_examples=25)
@given(st.integers(0, 2**32), st.sampled_from([1, 40, 3000, 20000]), st.sampled_from([1, 3, 500]), st.integers(1, 8))
def test_the_index_equals_a_search_by_brute_force(seed, size, people, k):
    rng = np.random.default_rng(seed)
    vectors, owners = rng.normal(size=(size, 8)).astype(np.float32), rng.integers(people, size=size)
    index, queries = VectorIndex(), rng.normal(size=(rng.choice([1, 3, 20]), 8)).astype(np.float32)
    for part, rows in enumerate(np.array_split(np.arange(size), min(size, 3))):
        index.extend([str(owner) for owner in owners[rows]], vectors[rows], ("visible", "infrared")[part % 2])
    snapshot = Snapshot(index, None, "")
    index.extend(["too late"] * len(queries), 100 * queries, "visible")
    for scores, found in zip(queries @ vectors.T, snapshot.search(queries, "visible", k), strict=True):
        best = sorted(((scores[owners == owner].max(), str(owner)) for owner in np.unique(owners)), reverse=True)[:k]
        assert [match.name for match in found] == [name for _, name in best]
        np.testing.assert_allclose([match.score for match in found], [score for score, _ in best], atol=1e-5)


def test_a_large_gallery_is_searched_without_onnx_runtime(tmp_path):
    program = """
import sys, numpy as np, reid_fast
from tests.doubles import ColourModel
gallery = reid_fast.Gallery(sys.argv[1], ColourModel())
gallery.add("many", np.ones((20_000, 3)), "visible")
print(gallery.search(np.ones((5, 3)), "visible")[4][0].name, "onnxruntime" in sys.modules)
"""
    assert python("-c", program, tmp_path / "team.db").stdout.split() == ["many", "False"]


@pytest.mark.parametrize(
    ("name", "vectors", "cause"),
    [
        ("a", [RED, [0, 0, 0]], "Row 1 of 'a' is all zeros"),
        ("a", [[np.nan, 1, 0]], "NaN"),
        ("a", np.ones((2, 4)), r"\(N, 3\)"),
        ("a", [], "no vectors"),
        (" ", RED, "cannot be a name"),
        ("\u200b\ufeff", RED, "cannot be a name"),
        ("a\nb", RED, "cannot be a name"),
        ("a" * 201, RED, "cannot be a name"),
    ],
)
def test_bad_enrolments_change_nothing(gallery, name, vectors, cause):
    with pytest.raises(ReidError, match=cause):
        gallery.add(name, vectors, "visible")
    assert gallery.names() == ["green", "red"]


def test_each_enrolled_modality_has_its_own_threshold(gallery):
    strict, lenient = calibration(0.9), calibration(0.5)
    gallery.set_calibration(
        replace(strict, pairs=[(lenient, strict)[p.query == p.enrolled].pairs[k] for k, p in enumerate(strict.pairs)])
    )
    gallery.add("red", GREEN, "infrared")
    found = gallery.search([0.6, 0.8, 0], "infrared")[0]
    assert [(m.name, round(m.score, 2), m.accepted) for m in found] == [("red", 0.75, True), ("green", 0.8, False)]


def test_names_are_text(gallery):
    for name in ("x'); DROP TABLE vectors;--", "007", " Zoe\u0308 ", "Zo\u00eb"):
        gallery.add(name, BLUE, "visible")
    assert gallery.names() == ["007", "Zo\u00eb", "green", "red", "x'); DROP TABLE vectors;--"]


@pytest.mark.parametrize(
    ("name", "variant"),
    [
        *(("ann", f"{mark}an{mark}n{mark}") for mark in "\u200b\ufeff\u00ad\u200c\u200d\u200e\u2060\ufe0f\u3164"),
        *(("ann lee", f"ann{space}lee") for space in ("\u00a0", "  ", "\u3000", " \u200b ", "\u202f", "\u2800")),
        ("ann", "\uff41\uff4e\uff4e"),  # full width
        ("fiona", "\ufb01ona"),
        ("Zo\u00eb", "Zoe\u200b\u0308"),
        ("\u0631\u0636\u0627", "\u0631\u200c\u0636\u0627\u200c"),  # these letters do not join anyway
        ("\u0639\u0644\u06cc\u200c\u0631\u0636\u0627", "\u0639\u0644\u06cc\u200c\u200b\u200c\u0631\u0636\u0627"),
    ],
)
def test_names_that_look_the_same_are_the_same(gallery, name, variant):
    gallery.add(name, BLUE, "visible")
    gallery.add(variant, BLUE, "visible")
    assert (name, 2, 0, 0) in gallery.entries()
    gallery.remove(variant)
    assert gallery.names() == ["green", "red"]


@pytest.mark.parametrize(
    ("name", "other"),
    [
        ("Ann", "ann"),
        ("team\u00b2", "team2"),
        ("\u0639\u0644\u06cc\u200c\u0631\u0636\u0627", "\u0639\u0644\u06cc\u0631\u0636\u0627"),  # Persian
        ("\u0915\u094d\u200d\u0937", "\u0915\u094d\u0937"),  # Devanagari, with a half form and without
        ("\U0001f469\u200d\U0001f692", "\U0001f469\U0001f692"),  # a firefighter; a woman and a fire engine
        ("\U0001f3f4\U000e0067\U000e0062\U000e0077\U000e006c\U000e0073\U000e007f", "\U0001f3f4"),  # Wales
    ],
)
def test_names_that_look_different_stay_as_given(gallery, name, other):
    gallery.add(name, BLUE, "visible")
    gallery.add(other, BLUE, "visible")
    assert set(gallery.names()) == {"green", "red", name, other}


@given(st.text(st.sampled_from("a e\u0308\u00a8\u200b\u200c\u200d\u0644\u064e\u0915\u094d\u2764\U0001f3f4\U000e0067")))
@example("\u00a8\u094d\u200ca")
@example(" \u200b")
def test_a_listed_name_stands_for_itself(text):
    listed = canonical_name(text)
    assert canonical_name(listed) == listed == canonical_name(unicodedata.normalize("NFD", text))


def test_stored_variants_of_a_name_are_one_person_and_are_all_erased(gallery):
    with sqlite3.connect(gallery.path) as db:
        rows = [(name, BLUE.astype("<f4").tobytes()) for name in ("ann", "an\u200bn", "\ufeffann", "\u200b")]
        db.executemany("INSERT INTO vectors (name, modality, vector) VALUES (?, 'visible', ?)", rows)
    assert gallery.entries()[:2] == [("\\u200b", 1, 0, 0), ("ann", 3, 0, 0)]
    assert sorted(match.name for match in gallery.search(BLUE, "visible", k=9)[0]) == gallery.names()
    gallery.remove("ann")
    gallery.remove("\\u200b")
    assert db.execute("SELECT DISTINCT name FROM vectors ORDER BY name").fetchall() == [("green",), ("red",)]


def test_other_weights_are_refused_by_name(gallery):
    with pytest.raises(ReidError, match=r"vectors of colours \(weights colours0+\).* of retrained \(weights retr"):
        Gallery(gallery.path, ColourModel("retrained"))


def test_other_files_are_left_alone(tmp_path):
    (tmp_path / "notes.txt").write_text("not a database " * 100)
    sqlite3.connect(tmp_path / "other.db").execute("CREATE TABLE theirs (x)").connection.close()
    for path in tmp_path.iterdir():
        before = path.read_bytes()
        with pytest.raises(ReidError, match="not a gallery"):
            Gallery(path, ColourModel())
        assert path.read_bytes() == before


def test_it_is_private_and_remove_erases_the_bytes(tmp_path):
    rng, path = np.random.default_rng(0), tmp_path / "team.db"
    with Gallery(path, ColourModel(dimension=64)) as gallery:
        for turn in range(60):
            crops = list(rng.integers(256, size=(9, 8, 4, 3), dtype=np.uint8))
            gallery.add(f"walker-{turn % 6}", rng.normal(size=(9, 64)), "visible", crops if turn % 6 < 3 else None)
        query = "SELECT vector, png FROM vectors JOIN crops USING (id) WHERE name = 'walker-1'"
        secrets = [b"walker-1", *(blob[-40:-16] for row in sqlite3.connect(path).execute(query) for blob in row)]
        assert sum(secret in path.read_bytes() for secret in secrets) > 170
        gallery.remove("walker-1")
        assert "walker-1" not in [m.name for m in gallery.search(np.ones(64), "visible", k=9)[0]]
        assert [entry.crops for entry in gallery.entries()] == [90, 90, 0, 0, 0]
        with pytest.raises(ReidError, match="Did you mean 'walker-5'"):
            gallery.remove("Walker-5")
    assert not any(secret in path.read_bytes() for secret in secrets)
    assert (list(tmp_path.iterdir()), path.stat().st_mode & 0o777) == ([path], 0o600)


def test_a_reader_follows_a_writer(gallery):
    def write(worker):
        with Gallery(gallery.path, ColourModel()) as other:
            for k in range(10):
                other.add(f"{worker}-{k}", BLUE, "visible")

    with ThreadPoolExecutor(2) as pool:
        jobs, counts = [pool.submit(write, worker) for worker in "ab"], []
        while not all(job.done() and job.result() is None for job in jobs):
            counts.append(len(gallery.search(BLUE, "visible", k=99)[0]))
    assert (counts, len(gallery.search(BLUE, "visible", k=99)[0])) == (sorted(counts), 22)
    Gallery(gallery.path).remove("red")
    assert "red" not in [match.name for match in gallery.search(RED, "visible", k=99)[0]]


WRITER = """
import itertools, resource, signal, sys, numpy as np
from reid_fast import Gallery, ReidError
from tests.doubles import ColourModel
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_FSIZE, (int(sys.argv[2]),) * 2)
gallery = Gallery(sys.argv[1], ColourModel(dimension=256))
try:
    for k in itertools.count():
        gallery.add(f"{k:05}", np.ones((50, 256)), "visible")
        print(f"{k:05}", flush=True)
except ReidError as error:
    sys.exit(str(error))
"""


def assert_whole(path, acknowledged):
    entries = Gallery(path, ColourModel(dimension=256)).entries()
    assert [entry.name for entry in entries][: len(acknowledged)] == acknowledged != []
    assert {entry.visible for entry in entries} == {50}
    assert sqlite3.connect(path).execute("PRAGMA integrity_check").fetchone() == ("ok",)


def test_what_add_acknowledged_survives_a_kill(tmp_path):
    command = [sys.executable, "-c", WRITER, tmp_path / "team.db", str(2**40)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment()) as writer:
        acknowledged = [writer.stdout.readline().strip() for _ in range(12)]
        writer.kill()
        acknowledged += writer.stdout.read().split()
    assert_whole(tmp_path / "team.db", acknowledged)


def test_a_full_disk_loses_nothing(tmp_path):
    result = python("-c", WRITER, tmp_path / "team.db", 400_000)
    assert "is as it was. Check the free space" in result.stderr
    assert_whole(tmp_path / "team.db", result.stdout.split())


def test_migration_is_whole_or_not_at_all(gallery):
    new, counts = ColourModel("retrained", dimension=5), np.arange(800, dtype=np.uint16).reshape(40, 20) + 9000
    gallery.add("blue", BLUE, "visible", [patch("blue")[..., ::-1]], color="bgr")
    gallery.add("warm", np.ones(3), "infrared", [counts], color="black-hot")
    gallery.set_calibration(calibration())
    with pytest.raises(ReidError, match=r"2 of the people .* without crops, such as 'green'"):
        Gallery(gallery.path).migrate(new)
    for name in ("green", "red"):
        gallery.remove(name)
    Gallery(gallery.path).migrate(new)
    (match,) = Gallery(gallery.path, new).search(new.embed(patch("blue"), "visible"), "visible", k=1)[0]
    assert (match.name, match.score, match.accepted) == ("blue", pytest.approx(1), False)
    with pytest.raises(ReidError, match="vectors of retrained"):
        gallery.add("late", RED, "visible")


@pytest.mark.parametrize(
    ("from_validation", "comparisons", "reason"),
    [(True, 10**6, None), (True, 500, "cannot support a false-match rate of 0.1%"), (False, 10**6, "other weights")],
)
def test_migration_keeps_the_rate_or_accepts_nobody(tmp_path, caplog, from_validation, comparisons, reason):
    gallery, new = Gallery(tmp_path / "team.db", ColourModel()), ColourModel("retrained")
    new.calibration = lambda: calibration(comparisons=comparisons)
    gallery.add("blue", BLUE, "visible", [patch("blue")])
    gallery.set_calibration(replace(calibration(), rate=0.001, from_validation=from_validation))
    gallery.migrate(new)
    migrated = Gallery(gallery.path, new)
    assert migrated.calibration.rate == 0.001
    assert migrated.search(BLUE, "visible")[0][0].accepted == (reason is None)
    assert reason in caplog.text if reason else not caplog.text


@pytest.mark.parametrize("pairs", [slice(None), slice(1)], ids=["both calibrated", "visible calibrated"])
def test_a_second_modality_of_an_enrolled_person_leaves_them_accepted(tmp_path, pairs):
    gallery, just_enough = Gallery(tmp_path / "team.db", ColourModel()), calibration(comparisons=100)
    gallery.add("red", RED, "visible")
    gallery.set_calibration(replace(just_enough, pairs=just_enough.pairs[pairs]))
    gallery.add("red", GREEN, "infrared")
    by_visible, by_infrared = gallery.search([RED, GREEN], "visible")
    assert (by_visible[0].accepted, by_infrared[0].accepted) == (True, pairs.stop is None)


def test_a_gallery_that_outgrows_its_calibration_accepts_nobody(gallery, caplog):
    gallery.set_calibration(calibration(comparisons=250))
    assert gallery.search(RED, "visible")[0][0].accepted
    gallery.add("blue", BLUE, "visible")
    assert not gallery.search(RED, "visible")[0][0].accepted
    assert "with 3 enrolled: the lowest is 1.2%" in caplog.text


def test_a_stored_gallery_of_format_1_opens_whole(tmp_path):
    with sqlite3.connect(tmp_path / "team.db") as db:
        db.executescript((ROOT / "tests" / "stored" / "gallery-1.sql").read_text())
    gallery = Gallery(tmp_path / "team.db", ColourModel())
    assert gallery.entries() == [("blue", 1, 0, 1), ("grey", 0, 1, 1)]
    assert gallery.search(BLUE, "visible")[0][0] == ("blue", pytest.approx(0.9984, abs=1e-4), True, None)
    gallery.migrate(ColourModel("retrained", dimension=4))
    assert gallery.search([0, 0, 1, 0], "visible")[0][0] == (
        "blue",
        pytest.approx(0.9984, abs=1e-4),
        False,
        "no threshold",
    )
    db.execute("PRAGMA user_version = 99")
    with pytest.raises(ReidError, match="format 99"):
        Gallery(tmp_path / "team.db")


def test_the_commands_from_enrolment_to_erasure(cli, made, data, tmp_path):
    run, bundle, other = made.lively_run("hff"), made.bundle("hff", "fp16"), made.run("hff")
    photos = shutil.copytree(data / "test" / "visible" / "0012", tmp_path / "photos")
    assert "Set --modality" in cli("gallery", "add", "g.db", "a", photos, "--model", run).err
    assert "There is no gallery" in cli("gallery", "list", "g.db").err
    assert cli("gallery", "add", "g.db", "a", photos, "--model", run, "--modality", "visible", "--keep-crops").ok
    assert json.loads(cli("gallery", "list", "g.db", "--json").out) == [
        {"name": "a", "visible": 3, "infrared": 0, "crops": 3}
    ]

    calibrate = "gallery", "calibrate", "g.db", "--model", bundle
    assert "3 held-out people cannot support a false-match rate of 1%" in cli(*calibrate).err
    assert "Write 1% as 0.01" in cli(*calibrate, "--rate", 5).err
    assert "from 3 of the model's validation people" in cli(*calibrate[:-1], run, "--rate", 0.2).out
    report = json.loads(cli(*calibrate, "--data", data, "--all", "--rate", 0.05, "--json").out)
    assert (report["people"], [row["query"] for row in report["thresholds"]]) == (8, ["visible", "infrared"])
    assert "rate of 4%, from 8 people" in cli(*calibrate, "--rate", 0.04).out
    search = photos / "0.png", "--gallery", "g.db", "--modality", "visible"
    assert "1.000  accepted  a" in cli("search", bundle, *search).out

    def best_scores(*queries):
        return [
            row["matches"][0]["score"] for row in json.loads(cli("search", run, *queries, *search[1:], "--json").out)
        ]

    queries = sorted(data.glob("test/visible/*/0.png"))
    assert best_scores(*queries) == pytest.approx([best_scores(query)[0] for query in queries], abs=1e-4)

    assert "gallery migrate" in cli("search", other, *search).err
    assert "rate of 4% was calibrated for other weights" in cli("gallery", "migrate", "g.db", "--model", other).out
    assert "cannot support a false-match rate of 4%" in cli(*calibrate[:-1], other).err
    assert "rate of 4%, from 8 people" in cli(*calibrate[:-1], other, "--data", data, "--all").out
    assert json.loads(cli("search", other, *search, "--json").out)[0]["matches"][0]["score"] == pytest.approx(1)
    assert cli("gallery", "remove", "g.db", "a").ok
    assert len(cli("gallery", "list", "g.db").out.splitlines()) == 1
