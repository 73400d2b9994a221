import json
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import reid_fast
from reid_fast.data.dataset import Sample
from reid_fast.formats.run import WEIGHTS
from tests.doubles import COLOURS, ColourModel, calibration, patch
from tests.helpers import ROOT, TINY, each_network, python


def test_version(cli):
    result = cli("--version")
    assert (result.ok, result.out) == (True, f"reid-fast {reid_fast.__version__}\n")


def test_a_missing_extra_is_named(cli, monkeypatch):
    for name in [name for name in sys.modules if name.startswith("reid_fast.onboard.video")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "av", None)
    assert 'pip install "reid-fast[video]"' in cli("track", "bundle", "clip.mp4").err


@pytest.mark.parametrize(
    ("command", "output"),
    [
        ("search {model} {data}/test/visible/0013 --gallery {data}/test --sheet sheet.png", "sheet.png"),
        ("explain {model} --data {data}", "pictures/{model.name}/cmc.png"),
        ("detector", "detector.onnx"),
        ("build {model} --fp16 --out bundle", "bundle/probes.safetensors"),
        ("build {run}", "bundles/{run.name}-fp32/probes.safetensors"),
    ],
)
def test_no_command_replaces_a_file_unasked(cli, run, bundles, data, command, output):
    places = {"model": bundles["fp32"], "run": run, "data": data}
    earlier = Path(output.format(**places))
    earlier.parent.mkdir(parents=True, exist_ok=True)
    earlier.write_text("earlier")
    assert "Add --overwrite" in cli(*(word.format(**places) for word in command.split())).err
    assert (earlier.read_text(), list(earlier.parent.iterdir())) == ("earlier", [earlier])


def test_a_bundle_is_not_built_over_itself(cli, bundles):
    shutil.copytree(bundles["fp32"], "bundle")
    assert "an input of this command" in cli("build", "bundle", "--out", "bundle", "--overwrite").err


def test_data(cli, data):
    found = json.loads(cli("data", data, "--json").out)
    counts = {name: (split["images"], split["identities"]) for name, split in found["splits"].items()}
    assert (found["layout"], counts) == ("own", {"train": (72, 12), "query": (15, 5), "gallery": (15, 5)})
    assert "36 infrared, 36 visible" in cli("data", data).out


def test_the_two_scripts_find_each_other_with_no_paths(data, tmp_path):
    trained = python("-m", "reid_fast.train", "--recipe", TINY, "--data", data, "--steps", 20, cwd=tmp_path)
    assert trained.returncode == 0, trained.stderr
    run = Path(trained.stdout.strip())
    built = python(ROOT / "export" / "build_engine.py", "--fp16", "--backend", "cpu", cwd=tmp_path)
    assert built.returncode == 0, built.stderr
    assert f"run: reid-fast check bundles/{run.name}-fp16" in built.stdout


def test_finishing_a_bundle_changes_nothing_in_it(cli, bundles):
    before = {path: path.stat().st_mtime_ns for path in bundles["fp16"].iterdir()}
    assert "Parity passed" in cli("build", bundles["fp16"]).out
    assert before == {path: path.stat().st_mtime_ns for path in bundles["fp16"].iterdir()}
    assert "--out" in cli("build", bundles["fp32"], "--fp16").err


def test_a_run_and_its_bundle_score_alike(cli, lively_run, bundles, data):
    by_run, by_bundle = (
        json.loads(cli("evaluate", m, "--data", data, "--json").out) for m in (lively_run, bundles["fp32"])
    )
    assert by_run["protocol"] == "infrared to visible"
    for name in ("rank1", "rank5", "rank10", "rank20", "mean_ap", "mean_inp"):
        assert by_bundle[name] == pytest.approx(by_run[name], abs=1e-3)
    assert "visible to infrared" in cli("evaluate", bundles["fp32"], "--data", data).out


def test_search_finds_the_query_itself_and_draws_it(cli, bundles, data):
    queries = [data / "test" / "visible" / person / "1.png" for person in ("0013", "0015")]
    Path("s.png").write_text("earlier")
    result = cli(
        "search",
        bundles["fp32"],
        *queries,
        "--gallery",
        data / "test",
        "--modality",
        "Visible",
        "--top",
        3,
        "--sheet",
        "s.png",
        "--overwrite",
        "--json",
    )
    best = [entry["matches"][0] for entry in json.loads(result.out)]
    assert best == [{"path": str(query), "score": pytest.approx(1, abs=1e-5)} for query in queries]
    with Image.open("s.png") as sheet, Image.open(queries[0]) as query:
        assert sheet.getpixel((8, 8)) == query.getpixel((0, 0))


def test_search_asks_for_what_it_cannot_know(cli, bundles, data, tmp_path):
    gallery = shutil.copytree(data / "test" / "visible" / "0013", tmp_path / "a" / "crops")
    search = "search", bundles["fp32"], gallery / "0.png", "--gallery", gallery
    assert "Set --modality" in cli(*search).err
    assert "Set --gallery-modality" in cli(*search, "--modality", "visible").err
    search = *search, "--modality", "visible", "--gallery-modality", "visible"
    assert len(cli(*search).out.splitlines()) == 4
    assert "an input of this command" in cli(*search, "--sheet", gallery / "1.png", "--overwrite").err


@each_network
def test_check(cli, made, network):
    bundle = made.bundle(network, "int8")
    report = json.loads(cli("check", bundle, "--backend", "cpu", "--seconds", 0, "--json").out)
    assert (report["passed"], report["precision"], report["parity"][0]["passed"]) == (True, "int8", True)
    assert [row["batch"] for row in report["latency"]] == [1, 8] * (2 if network == "tfcnet" else 1)
    assert all(0 < row["p50_ms"] <= row["p99_ms"] for row in report["latency"])
    assert "p99 ms" in cli("check", bundle, "--backend", "cpu", "--seconds", 0, "--modality", "infrared").out


def test_check_fails_on_damage_that_loading_would_not_touch(cli, bundles, tmp_path):
    weights = shutil.copytree(bundles["fp16"], tmp_path / "bundle") / WEIGHTS
    weights.write_bytes(weights.read_bytes()[::-1])
    result = cli("check", "bundle", "--json")
    assert (result.ok, json.loads(result.out)["passed"]) == (False, False)
    assert "checksum. Copy the bundle again" in result.err


def test_reranked_scores_come_apart(cli, bundles, data):
    plain, both = (
        json.loads(cli("evaluate", bundles["fp32"], "--data", data, "--json", "--protocol", "Infrared to", *more).out)
        for more in ([], ["--rerank"])
    )
    assert [(p["protocol"], p["reranked"]) for p in both["protocols"]] == [
        ("infrared to visible", False),
        ("infrared to visible, re-ranked", True),
    ]
    assert both["mean_ap"] == plain["mean_ap"]
    assert "They are: infrared to visible" in cli("evaluate", bundles["fp32"], "--data", data, "--protocol", "x").err


@each_network
def test_explain_draws_four_pictures_whatever_the_identities_are_called(cli, made, data, tmp_path, network):
    root = shutil.copytree(data, tmp_path / "data")
    for folder in list(root.glob("test/*/0012")):
        folder.rename(folder.with_name("$\\nope{$"))
    result = cli("explain", made.bundle(network, "fp32"), "--data", root)
    assert [Path(line).name for line in result.out.splitlines()] == [
        "heatmaps.png",
        "embeddings.png",
        "alignment.png",
        "cmc.png",
    ]
    for line in result.out.splitlines():
        with Image.open(line) as picture:
            assert len(picture.getcolors(1 << 20)) > 50


def test_demo_reports_on_the_bundle_that_it_built(cli, data):
    from tests.videos import read

    result = cli("demo", "--data", data, "--recipe", TINY)
    assert result.ok, result.err
    (run,), (bundle,) = Path("runs").iterdir(), Path("bundles").iterdir()
    assert f"Bundle: {bundle} (fp16" in result.out
    printed_map = float(re.search(r"^infrared to visible(?: +\S+){4} +(\S+)", result.out, re.M)[1])
    run_map = json.loads(cli("evaluate", run, "--data", data, "--json").out)["mean_ap"]
    assert printed_map == pytest.approx(100 * run_map, abs=2)

    first_queries = [np.asarray(Image.open(path).convert("L")) for path in data.glob("test/infrared/0012/*")]
    tile = (
        Image.open(run / "search.png").convert("L").crop((8, 8, 8 + 96, 8 + 192)).resize(first_queries[0].shape[::-1])
    )
    assert min(np.abs(np.asarray(tile, int) - query).mean() for query in first_queries) < 5

    assert reid_fast.Gallery(run / "clip.db").names() == ["0012", "0013", "0014"]
    frames = read(run / "clip.mp4")
    assert [seconds for _, seconds, _ in frames] == [round(k / 15, 3) for k in range(200)]
    by_day, by_night = (np.median(frames[k][2][:, :768]) for k in (50, 150))
    assert by_day > 40 > 3 > by_night
    assert np.median(frames[150][2][:, 768:]) > 20  # the thermal picture
    assert result.out.endswith(f"Review page: {run / 'record' / 'review.html'}\n")
    assert (run / "record" / "review.html").is_file()


def test_the_demos_clip_names_those_enrolled_and_nobody_else(tmp_path):
    from reid_fast.onboard.demo import track_generated_clip

    model, samples = ColourModel(), []
    model.modalities, model.calibration = ("visible",), calibration
    for name, colour in COLOURS.items():
        Image.fromarray(patch(colour)).save(tmp_path / f"{name}.png")
        samples += [Sample(tmp_path / f"{name}.png", name, "visible", 0)] * 4
    account = track_generated_clip(model, samples, tmp_path / "clip.mp4", tmp_path / "record")
    named, enrolled, wrong = map(int, re.findall(r"\d+", account))
    assert (enrolled > 150, named > 0.9 * enrolled, wrong) == (True, True, 0), account


def corrupt_image(root):
    (root / "train" / "visible" / "0003" / "1.png").write_bytes(b"\x89PNG\r\n")


def one_identity(root):
    for folder in list((root / "train").glob("*/*")):
        if folder.name != "0000":
            shutil.rmtree(folder)


def empty(root):
    shutil.rmtree(root)
    root.mkdir()


@pytest.mark.parametrize(
    ("spoil", "options", "message"),
    [
        (shutil.rmtree, [], "There is no folder"),
        (empty, [], "is empty. Arrange"),
        (corrupt_image, [], "0003/1.png cannot be read"),
        (one_identity, [], "1 training identity"),
        (None, ["--set", "loss.margn=1"], "Did you mean 'loss.margin'"),
        (None, ["--resume"], "There is no run"),
    ],
)
def test_training_refuses_bad_input_before_writing(cli, data, tmp_path, spoil, options, message):
    root = shutil.copytree(data, tmp_path / "data")
    if spoil:
        spoil(root)
    result = cli("train", "--recipe", TINY, "--data", root, *options)
    assert (result.ok, result.out) == (False, "")
    assert message in result.err
    assert not Path("runs").exists()


def test_a_diverging_run_can_be_tried_again_in_the_same_folder(cli, data):
    train = "train", "--recipe", TINY, "--data", data, "--out", "run", "--steps", 4
    assert "NaN" in cli(*train, "--set", "optimizer.lr=1e20").err
    assert cli(*train).ok


def test_a_run_is_never_overwritten(cli, run, data):
    before = (run / WEIGHTS).stat().st_mtime_ns
    assert "already holds a run" in cli("train", "--recipe", TINY, "--data", data, "--out", run).err
    assert "holds other files" in cli("train", "--recipe", TINY, "--data", data, "--out", data).err
    assert "other settings" in cli("train", "--resume", "--out", run, "--steps", 99).err
    assert "already finished" in cli("train", "--resume", "--out", run).err
    assert (run / WEIGHTS).stat().st_mtime_ns == before


def test_no_query_with_a_possible_match(cli, bundles, data, tmp_path):
    for modality, person in (("visible", "0012"), ("infrared", "0013")):
        shutil.copytree(data / "test" / modality / person, tmp_path / "data" / "test" / modality / person)
    assert "No query has a possible match" in cli("evaluate", bundles["fp32"], "--data", "data").err


def test_missing_and_damaged_models(cli, run, data, tmp_path):
    assert "no finished run" in cli("build").err
    assert "no folder" in cli("evaluate", "nowhere", "--data", data).err
    weights = shutil.copytree(run, tmp_path / "run") / WEIGHTS
    weights.write_bytes(weights.read_bytes()[:5000])
    assert "damaged" in cli("build", "run").err
