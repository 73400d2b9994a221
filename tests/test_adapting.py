"""Adapting to a camera. Most tests take the stored imported bundle, which is tiny and has both modalities."""

import json
import shutil
import tarfile
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace
from PIL import Image

import reid_fast
from reid_fast import ReidError
from reid_fast.core.files import read_metadata
from reid_fast.data.generated import Appearance, draw
from reid_fast.evaluation.adaptation import embed_with_mirrored, estimate_people, shrunk_mean, statistics_of
from reid_fast.evaluation.calibration import Embedded, calibrate_vectors
from reid_fast.formats.adaptation import adapted_calibration, centred
from reid_fast.formats.bundle import IMPORTED_FORMAT, MANIFEST, Manifest
from reid_fast.onboard.adaptation.crops import CameraCrop, balanced, crops_in
from reid_fast.onboard.record.reader import Record
from reid_fast.training.distillation import teacher_vectors
from tests.flights import Walk, write_flight
from tests.helpers import ROOT, python, unpack_bundle

PEOPLE, PICTURES = 24, 2
TINTS = {"warm": (28, 14, 0), "cold": (0, 14, 28)}


def picture(person, camera="warm", take=0):
    """Four stripes in the person's own colours, with a camera's tint; or as one channel, for the camera "heat"."""
    stripes = np.random.default_rng(person).uniform(10, 170, (4, 1, 3))
    pixels = np.kron(stripes, np.ones((16, 32, 1))) + np.random.default_rng([person, take]).normal(0, 3, (64, 32, 3))
    return (1.4 * pixels[..., 0] if camera == "heat" else pixels + TINTS[camera]).clip(0, 255).astype(np.uint8)


def crops_of(camera):
    return [picture(person, camera, take) for person in range(PEOPLE) for take in range(PICTURES)]


def save(pictures, folder):
    folder.mkdir(parents=True)
    for number, pixels in enumerate(pictures):
        Image.fromarray(pixels).save(folder / f"{number:03}.png")
    return folder


def load(folder):
    return reid_fast.load(folder, "cpu", threads=1)


def by_hand(model, pictures, crops, modality):
    vectors, of_mirrored = embed_with_mirrored(model, crops, modality)
    differences = model.embed(pictures, modality) - shrunk_mean(vectors, estimate_people(vectors, of_mirrored))
    return differences / np.linalg.norm(differences, axis=1, keepdims=True)


def assert_adapted_to(folder, crops, modality, base):
    pictures = [picture(99, "heat" if modality == "infrared" else "cold")]
    expected = by_hand(load(base), pictures, crops, modality)
    assert (load(folder).embed(pictures, modality) * expected).sum() == pytest.approx(1, abs=1e-4)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """The `base` bundle; `warm` and `cold`, adapted to those visible cameras; and `drone`, which is `warm` and heat."""
    folder = tmp_path_factory.mktemp("adapted")
    base, _ = unpack_bundle("0.3.0-imported-fp16", folder)
    for camera in TINTS:
        assert reid_fast.adapt(base, crops_of(camera), folder / camera, "visible", backend="cpu") == {"visible": 48}
    reid_fast.adapt(folder / "warm", crops_of("heat"), folder / "drone", backend="cpu")
    return SimpleNamespace(base=base, **{name: folder / name for name in (*TINTS, "drone")})


@pytest.fixture
def two_cameras(tmp_path):
    """A data set of the same people in the warm camera and the cold one."""
    lines = ["path,identity,modality,camera,split"]
    for camera in TINTS:
        paths = sorted(save(crops_of(camera), tmp_path / "set" / camera).iterdir())
        lines += [f"{camera}/{path.name},{row // PICTURES},visible,{camera},test" for row, path in enumerate(paths)]
    (tmp_path / "set" / "list.csv").write_text("\n".join(lines))
    return tmp_path / "set"


def test_each_modality_loses_its_own_cameras_mean_on_every_path(models):
    base, model = load(models.base), load(models.drone)
    seen, felt = picture(50), picture(51, "heat")
    expected = [
        by_hand(base, [seen], crops_of("warm"), "visible")[0],
        by_hand(base, [felt], crops_of("heat"), "infrared")[0],
    ]
    together = model.embed([seen, felt] * 9, ["visible", "infrared"] * 9)  # more than one batch
    np.testing.assert_allclose(together, expected * 9, atol=1e-4)
    np.testing.assert_allclose(model.embed(seen, "visible"), expected[:1], atol=1e-4)
    from_boxes = model.embed_boxes(felt, [[500, 0, 600, 9], [0, 0, 32, 64]])
    np.testing.assert_allclose(from_boxes, [np.zeros(24), expected[1]], atol=1e-4)
    assert (model.embed([], "visible").shape, from_boxes.dtype) == ((0, 24), np.float32)
    np.testing.assert_array_equal(model.unadapted.embed(seen, "visible"), base.embed(seen, "visible"))


def test_a_modality_that_was_not_adapted_is_refused_and_none_is_guessed(models):
    model = load(models.warm)
    for use in (
        lambda: model.embed(picture(0, "heat")),
        lambda: model.embed_boxes(picture(0), [], "infrared"),
        lambda: reid_fast.load(models.warm, "cpu", "infrared"),
        lambda: reid_fast.Tracker(model).update(picture(0, "heat"), []),
        lambda: reid_fast.TwoCameraTracker(model),
    ):
        with pytest.raises(ReidError, match="adapted to no infrared camera"):
            use()
    with pytest.raises(ReidError, match="could be either"):
        model.embed(picture(0))


def test_adapted_cameras_share_a_gallery_which_migrate_carries_across(models, tmp_path):
    base, warm, cold, file = load(models.base), load(models.warm), load(models.cold), tmp_path / "team.db"
    people = range(100, 130)

    def found_in_the_cold_camera(model):
        with reid_fast.Gallery(file, model) as gallery:
            matches = gallery.search(model.embed([picture(k, "cold") for k in people], "visible"), "visible", k=1)
        return np.mean([best.name == str(k) for k, (best,) in zip(people, matches, strict=True)])

    with reid_fast.Gallery(file, base) as gallery:
        for person in people:
            gallery.add(str(person), base.embed(picture(person), "visible"), "visible", [picture(person)])
    before = found_in_the_cold_camera(base)
    with pytest.raises(ReidError, match=r"bundle \(not adapted\).* warm \(adapted to a camera\).*gallery migrate"):
        reid_fast.Gallery(file, warm)
    with reid_fast.Gallery(file) as gallery:
        gallery.migrate(warm)
    assert found_in_the_cold_camera(cold) > max(before + 0.3, 0.8)
    with pytest.raises(ReidError, match=r"warm \(adapted to a camera\).* bundle \(not adapted\)"):
        reid_fast.Gallery(file, base)


def test_cameras_share_a_gallerys_rate_and_keep_their_own_thresholds(models, cli):
    Image.fromarray(picture(0)).save("ana.png")
    assert cli("gallery", "add", "team.db", "ana", "ana.png", "--model", models.warm, "--modality", "visible").ok
    assert cli("gallery", "calibrate", "team.db", "--model", models.warm, "--rate", 0.2).ok
    with reid_fast.Gallery("team.db", load(models.cold)) as gallery:
        assert gallery.calibration == replace(gallery.model.calibration(), rate=0.2, from_validation=True)
        assert gallery.calibration.subspaces != gallery.own_calibration.subspaces


@pytest.mark.parametrize(("offset", "directions"), [(0, 24), (3, 24), (3, 8)])
def test_the_calibration_keeps_its_rate_on_a_camera_whose_strangers_look_closer(offset, directions):
    rng = np.random.default_rng(0)

    def camera(people, offset, directions):
        vectors = rng.normal(size=(people, 1, 32)) + 0.3 * rng.normal(size=(people, 4, 32))
        vectors[..., directions:] = 0
        vectors[..., -1] = offset * np.sqrt(directions)
        return (vectors / np.linalg.norm(vectors, axis=2, keepdims=True)).astype(np.float32)

    unadapted = calibrate_vectors([Embedded("visible", np.arange(100), camera(100, 1, 24))], 0.01, {"visible": 32})
    crops = camera(100, offset, directions).reshape(-1, 32)
    calibration = adapted_calibration(unadapted, {"visible": statistics_of(crops, 100)})
    threshold = calibration.thresholds("visible", {"visible": np.array([1])})["visible"].score
    strangers = centred(camera(400, offset, directions)[:, 0], shrunk_mean(crops, 100))
    assert 0.001 < np.mean(strangers[:200] @ strangers[200:].T > threshold) < 0.015


def test_tracks_are_the_unadapted_models_and_records_hold_adapted_vectors(models, tmp_path):
    model = load(models.warm)
    plain, adapted = reid_fast.Tracker(load(models.base)), reid_fast.Tracker(model)
    boxes = [[32 * place, 0, 32 * place + 32, 64] for place in range(3)]
    with reid_fast.Recorder(tmp_path / "flight", model) as recorder:
        for step, order in enumerate([(0, 1, 2)] * 3 + [(1, 0, 2)] * 3):
            frame = np.hstack([picture(person, take=step) for person in order])
            tracks = adapted.update(frame, boxes, "visible", step / 2)
            assert tracks == plain.update(frame, boxes, "visible", step / 2)
            recorder.update(step / 2, tracks, adapted.views)
    vectors = [adapted.views["visible"].sightings[track.id].vector for track in tracks]
    np.testing.assert_allclose(vectors, model.embed_boxes(frame, boxes, "visible"), atol=1e-4)
    with Record(tmp_path / "flight") as record:
        record.require_weights_of(load(models.cold))
        with pytest.raises(ReidError, match="not adapted"):
            record.require_weights_of(model.unadapted)


def test_the_command_takes_both_cameras_from_folders_without_torch(models, tmp_path):
    save(crops_of("warm"), tmp_path / "crops" / "visible")
    save(crops_of("heat"), tmp_path / "crops" / "thermal")
    Image.new("RGB", (640, 480)).save(tmp_path / "crops" / "scene.png")
    program = "import sys; sys.modules['torch'] = None; from reid_fast.cli import main; main()"
    result = python("-c", program, "adapt", models.base, tmp_path / "crops", "--out", tmp_path / "out")
    assert "adapted on 48 visible and 48 infrared crops" in result.stdout, result.stderr
    assert "1 of the 97 pictures are scenes" in result.stderr
    assert_adapted_to(tmp_path / "out", crops_of("warm"), "visible", models.base)
    assert_adapted_to(tmp_path / "out", crops_of("heat"), "infrared", models.base)


def test_a_data_sets_cameras_are_mixed_only_on_request(models, two_cameras, cli):
    for choice in ((), ("--camera", 1, "--camera", 7)):
        assert "0: visible, 48 crops such as" in cli("adapt", models.base, two_cameras, "--out", "out", *choice).err
    assert cli("adapt", models.base, two_cameras, "--out", "out", "--camera", 1).ok
    assert_adapted_to("out", crops_of("cold"), "visible", models.base)
    assert cli("adapt", models.base, two_cameras, "--out", "both", "--camera", 0, "--camera", 1).ok
    assert_adapted_to("both", crops_of("warm") + crops_of("cold"), "visible", models.base)


def test_evaluate_shows_the_gain(models, two_cameras, cli):
    plain = json.loads(cli("evaluate", models.base, "--data", two_cameras, "--json").out)
    before, after = json.loads(cli("evaluate", models.warm, "--data", two_cameras, "--adapt", "--json").out)[
        "protocols"
    ]
    assert before == plain["protocols"][0]
    assert after["protocol"].endswith("adapted to each camera")
    assert after["mean_ap"] > before["mean_ap"] + 0.3


def test_a_record_of_any_model_gives_its_crops(models, tmp_path):
    colours = np.random.default_rng(0).integers(256, size=(48, 3)).tolist()
    walks = [Walk(track, track // 8, track // 8 + 0.1, tuple(colour)) for track, colour in enumerate(colours)]
    record = write_flight(tmp_path / "flight", walks)
    assert reid_fast.adapt(models.base, record, tmp_path / "out", backend="cpu") == {"visible": 48}
    patches = [np.full((40, 20, 3), colour, np.uint8) for colour in colours]
    expected = by_hand(load(models.base), [picture(0)], patches, "visible")
    np.testing.assert_allclose(load(tmp_path / "out").embed(picture(0), "visible"), expected, atol=0.01)  # from JPEG


def test_a_long_track_counts_as_two_usual_ones():
    lengths = {"a": 3, "b": 4, "c": 500}
    crops = [CameraCrop(name, "visible", (ROOT, name)) for name, length in lengths.items() for _ in range(length)]
    assert "".join(balanced(crops)) == "aaa" + "bbbb" + 8 * "c"


@given(st.integers(1, 30), st.integers(1, 6), st.floats(0, 5))
def test_people_are_counted_however_close_a_camera_puts_them(people, pictures, offset):
    rng = np.random.default_rng(0)
    looks = np.repeat(rng.normal(size=(people, 256)) + offset, pictures, axis=0)
    vectors, of_mirrored = (centred(looks + 0.2 * rng.normal(size=looks.shape), 0) for _ in range(2))
    assert estimate_people(vectors, of_mirrored) == pytest.approx(people)


def test_the_fewer_the_people_the_less_of_their_mean_is_subtracted():
    vectors = np.array([[0.6, 0.8], [0.6, -0.8]], np.float32)  # the mean's squared length is 0.36, the variance 0.64
    lengths = [shrunk_mean(vectors, people)[0] for people in (1, 2, 9, 10**6)]
    assert lengths == pytest.approx([0, 0, 0.6 * (1 - 0.08 / 0.36), 0.6], abs=1e-5)


def test_a_harvest_gives_its_tracks_or_names_its_damage(models, tmp_path):
    with tarfile.open(ROOT / "tests" / "stored" / "harvests" / "1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    harvest, model = tmp_path / "set", load(models.base)
    found = crops_in(harvest, model, None, ())
    assert sorted(crop.picture for crop in found) == sorted(harvest.glob("train/*/*.jpg"))  # and not its sheets
    (harvest / "harvest.json").write_text("{")
    with pytest.raises(ReidError, match=r"harvest\.json is damaged"):
        crops_in(harvest, model, None, ())


@pytest.mark.parametrize("people", [[0], [0, 1], [0] * 14 + [1, 2, 3, 4, 5, 6]], ids=["one", "two", "mostly one"])
def test_the_starter_refuses_crops_of_too_few_people(people, tmp_path):
    rng = np.random.default_rng(0)
    crops = [draw(Appearance.random(np.random.default_rng(person)), "visible", rng) for person in (people * 40)[:40]]
    with pytest.raises(ReidError, match="would erase their looks"):
        reid_fast.adapt("starter", crops, tmp_path / "out", "visible", backend="cpu", threads=1)
    assert not list(tmp_path.iterdir())


def test_the_starter_is_adapted_and_replaced_only_on_request(tmp_path, cli):
    rng = np.random.default_rng(0)
    crops = save([draw(Appearance.random(rng), "visible", rng) for _ in range(40)], tmp_path / "visible")
    assert cli("adapt", "starter", crops, "--out", "out", "--backend", "cpu").ok
    assert (tmp_path / "out" / "NOTICE").is_file()
    assert "Add --overwrite" in cli("adapt", "starter", crops, "--out", "out").err
    assert "is an input" in cli("adapt", "out", crops, "--out", "out", "--overwrite").err
    assert cli("adapt", "starter", crops, "--out", "out", "--backend", "cpu", "--overwrite").ok
    (tmp_path / "out" / "notes.txt").touch()
    assert "holds notes.txt" in cli("adapt", "starter", crops, "--out", "out", "--overwrite").err


def test_mistakes_are_named_and_leave_nothing(models, tmp_path, cli):
    few, enough = save(crops_of("warm")[:39], tmp_path / "few"), save(crops_of("warm"), tmp_path / "visible")
    frames = save([np.zeros((480, 640, 3), np.uint8)], tmp_path / "frames")
    for arguments, message in [
        ((models.base, few, "--modality", "visible"), "39 visible crops, and adapting takes at least 40"),
        ((models.base, few), "Set --modality"),
        ((models.base, enough, "--modality", "infrared"), "no infrared crops"),
        ((models.base, enough, "--camera", 1), "Leave out --camera"),
        ((models.base, frames), "1 of the 1 pictures are scenes"),
        ((models.base, "missing"), "no file or folder missing"),
        ((ROOT / "tests" / "stored" / "edge-1", enough), "is a run"),
    ]:
        assert message in cli("adapt", *arguments, "--out", "out").err
    assert not (tmp_path / "out").exists()


def test_an_earlier_release_refuses_an_adapted_bundle(models):
    with pytest.raises(ReidError, match="Upgrade reid-fast"):
        read_metadata(models.warm / MANIFEST, Manifest, IMPORTED_FORMAT, "")


def test_check_names_the_adaptation_and_finds_it_damaged(models, tmp_path, cli):
    bundle = shutil.copytree(models.warm, tmp_path / "bundle")
    check = "check", bundle, "--backend", "cpu", "--batch", 1, "--seconds", 0
    assert "Adapted to its visible camera, from 48 crops" in cli(*check).out
    file = bundle / "adaptation.json"
    file.write_bytes(file.read_bytes().replace(b'"crops":48', b'"crops":49'))
    assert "adaptation.json does not match its checksum" in cli(*check).err
    file.unlink()
    with pytest.raises(ReidError, match=r"adaptation\.json is missing"):
        load(bundle)


def test_building_again_keeps_the_adaptation_and_deepstream_is_refused(models, tmp_path, cli):
    assert "DeepStream's graph would not be" in cli("build", models.warm, "--out", "again", "--deepstream").err
    assert cli("build", models.warm, "--out", "again", "--backend", "cpu").ok
    assert_adapted_to("again", crops_of("warm"), "visible", models.base)
    assert json.loads((tmp_path / "again" / MANIFEST).read_text())["format"] == 3
    assert load("again").checksum == load(models.warm).checksum


def test_a_teacher_is_taken_without_its_adaptation(models, two_cameras):
    samples = [SimpleNamespace(path=path, modality="visible") for path in sorted(two_cameras.glob("*/00?.png"))]
    np.testing.assert_array_equal(teacher_vectors(models.warm, samples), teacher_vectors(models.base, samples))


def test_the_stored_adapted_bundle_opens_its_gallery(tmp_path):
    bundle, recorded = unpack_bundle("format3-adapted-fp16", tmp_path)
    with reid_fast.Gallery(tmp_path / "team.db", load(bundle), create=False) as gallery:
        ((match,),) = gallery.search(recorded[0], "visible")
        assert (match.name, match.score) == ("ana", pytest.approx(1, abs=1e-4))
        assert gallery.thresholds("visible")["visible"].score == pytest.approx(0.5823, abs=1e-4)


@pytest.mark.full
def test_tensorrts_own_code_gives_the_adapted_embeddings_of_the_cpu(made, standin, tmp_path, monkeypatch):
    """On the stand-ins, with frames on the host and on the device. It proves nothing about a GPU."""
    pytest.importorskip("cuda.bindings")
    monkeypatch.setattr("reid_fast.evaluation.adaptation.MIN_PEOPLE", 1)  # random weights tell few people apart
    crops = [*save(crops_of("warm"), tmp_path / "visible").iterdir(), *crops_of("heat")]
    reid_fast.adapt(made.bundle("edge", "fp32"), crops, tmp_path / "out", backend="cpu")
    variables = standin | {"XDG_CACHE_HOME": str(tmp_path / "cache")}
    checked = python("-m", "reid_fast", "check", tmp_path / "out", "--seconds", 0, "--batch", 1, **variables)
    assert "Parity passed: tensorrt crops" in checked.stdout, checked.stderr
    used = python(ROOT / "tests" / "standin" / "embed.py", tmp_path / "out", "cuda-bindings", **variables)
    assert used.returncode == 0, used.stderr
