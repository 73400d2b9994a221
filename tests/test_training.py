import json
import os
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from torch.utils._python_dispatch import TorchDispatchMode

import reid_fast
from reid_fast import ReidError
from reid_fast.core.types import MODALITIES
from reid_fast.data.dataset import Sample, identities_of
from reid_fast.data.generated import write_generated
from reid_fast.data.layouts import read_dataset
from reid_fast.evaluation.protocols import evaluate
from reid_fast.export.build import Options, build_bundle
from reid_fast.formats.recipe import Augment, Batch, Schedule
from reid_fast.formats.recipe_files import load_recipe
from reid_fast.formats.run import METRICS, STATE, WEIGHTS, ExtraInputs, Run, exclusive
from reid_fast.models.devices import setting
from reid_fast.models.registry import create_network
from reid_fast.models.trained import Reference
from reid_fast.training import loop
from reid_fast.training.augment import _swap_low_frequencies, augment
from reid_fast.training.batches import PairSampler
from reid_fast.training.optimizer import rate_factor
from reid_fast.training.replay import EAGER_STEPS
from reid_fast.training.trainer import Trainer
from tests.helpers import RECIPES, ROOT, TINY, each_network, environment, lively_network, run_with, tiny_recipe
from tests.interrupted import interrupt


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(1, 5)), min_size=2, max_size=9), st.integers(0, 99))
def test_batches_are_balanced_pairs(counts, step):
    samples = [
        Sample(None, str(person), modality, 0)
        for person, (infrared, visible) in enumerate(counts)
        for modality in ["infrared"] * infrared + ["visible"] * visible
    ]
    sampler = PairSampler(samples, Batch(identities=3, pairs=2), seed=0)
    rows = sampler.rows(step)
    assert list(Counter(sampler.labels[rows]).values()) == [4] * min(3, len(counts))
    for first, second in rows.reshape(2, -1).T:
        infrared, visible = counts[int(samples[first].identity)]
        assert samples[first].identity == samples[second].identity
        assert (samples[first].modality, samples[second].modality) == (
            "infrared" if infrared else "visible",
            "visible",
        )
        assert first != second or (infrared, visible) == (0, 1)


def test_a_pair_moves_alike():
    half = torch.randint(256, (8, 32, 16, 3), dtype=torch.uint8)
    first, second = augment(torch.cat([half, half]), Augment(shift=0.2), np.random.default_rng(0)).chunk(2)
    torch.testing.assert_close(first, second)
    assert (first - half.permute(0, 3, 1, 2)).abs().mean() > 20


def test_no_augmentation_is_the_preprocessed_image():
    pixels = torch.randint(256, (2, 32, 16, 3), dtype=torch.uint8)
    result = augment(pixels, Augment(flip=0, shift=0), np.random.default_rng(0))
    torch.testing.assert_close(result, pixels.permute(0, 3, 1, 2).float(), atol=1e-2, rtol=0)


def test_schedules():
    assert [rate_factor(Schedule(), step, 300, 10) for step in (0, 99, 100, 200)] == pytest.approx([1, 1, 0.1, 0.01])
    cosine = Schedule(warmup=0.1, decay="cosine")
    assert [rate_factor(cosine, step, 100, 10) for step in (0, 50, 100)] == pytest.approx([0.1, 0.5, 0])


@pytest.mark.parametrize(
    ("network", "lowest_map"), [("hff", 0.35), pytest.param("tfcnet", 0.3, marks=pytest.mark.full), ("edge", 0.35)]
)
def test_training_learns_what_an_untrained_network_cannot(network, lowest_map, tmp_path):
    data = write_generated(tmp_path / "data", train=60, test=20, images=4)
    settings = "schedule.steps=300", "batch.identities=8", "validation=0", "augment.erase=0"
    recipe = tiny_recipe(*settings, network=network)
    protocols = read_dataset(data).protocols
    torch.manual_seed(0)
    before = evaluate(Reference(create_network(recipe.model, MODALITIES).eval(), MODALITIES), protocols)[0]
    after = evaluate(reid_fast.load(loop.train(recipe, data, tmp_path / "run").folder), protocols)[0]
    print(network, before.mean_ap, after.mean_ap)
    assert before.mean_ap < 0.2
    assert after.mean_ap > lowest_map


@pytest.mark.parametrize(
    ("network", "backbone", "transformer", "rest"),
    [
        ("hff", "backbone.conv1.0.weight", "layers.0.attn.qkv.weight", "fusions.0.nca.q"),
        (
            "tfcnet",
            "streams.infrared.backbone.bn1.bias",
            "streams.visible.transformers.gfc.position",
            "projections.0.0.bias",
        ),
        ("edge", "backbone.bn1.bias", None, "projections.0.0.bias"),
    ],
)
def test_each_group_of_parameters_gets_its_own_rate(data, network, backbone, transformer, rest):
    scales = "optimizer.backbone_scale=0.1", "optimizer.transformer_scale=0", "optimizer.rest_scale=0.5"
    recipe = tiny_recipe(*scales, "optimizer.lr=1e-3", "schedule.warmup=0", network=network)
    trainer = Trainer(recipe, read_dataset(data).train, torch.device("cpu"), pretrained=False)
    trainer.step()
    rates = {parameter: group["lr"] for group in trainer.optimizer.param_groups for parameter in group["params"]}
    assert rates[trainer.network.get_parameter(backbone)] == pytest.approx(1e-4)
    assert rates[trainer.network.get_parameter(rest)] == pytest.approx(5e-4)
    assert {rates[parameter] for parameter in trainer.modules.objective.parameters()} == {1e-3}
    if transformer:
        assert trainer.network.get_parameter(transformer).grad is None


def test_the_log_and_the_validation_identities(run, data):
    lines = [json.loads(line) for line in (run / METRICS).read_text().splitlines()]
    assert [(line["step"], "validation" in line) for line in lines] == [
        (10, False),
        (15, True),
        (20, False),
        (30, True),
    ]
    for line in lines:
        assert line["loss"] == pytest.approx(0.5 * line["identity"] + 0.5 * line["triplet"] + line["pcl"], rel=1e-5)
    held = Run.open(run).metadata.validation_identities
    assert len(held) == 3
    assert set(held) < set(identities_of(read_dataset(data).train))


def test_a_seed_reproduces_without_the_test_images(run, data, tmp_path):
    copy = shutil.copytree(data, tmp_path / "data")
    for path in (copy / "test").rglob("*.png"):
        path.write_bytes(b"never opened")
    same, other = (loop.train(tiny_recipe(f"seed={seed}"), copy, tmp_path / str(seed)) for seed in (0, 1))
    assert same.weights.read_bytes() == (run / WEIGHTS).read_bytes() != other.weights.read_bytes()


@pytest.mark.parametrize("at", [12, 23])
def test_resuming_gives_the_same_weights_and_log(run, data, tmp_path, monkeypatch, at):
    stopped = interrupt(monkeypatch, tiny_recipe(), data, tmp_path / "run", at)
    with pytest.raises(ReidError, match="--resume"):
        reid_fast.load(stopped.folder)
    loop.resume(stopped)
    for name in (WEIGHTS, METRICS):
        assert (stopped.folder / name).read_bytes() == (run / name).read_bytes()


def test_resuming_on_other_data_is_refused(data, tmp_path, monkeypatch):
    stopped = interrupt(monkeypatch, tiny_recipe(), data, tmp_path / "run", 1)
    with pytest.raises(ReidError, match="not those"):
        loop.resume(stopped, data / "train")


def test_a_nan_loss_stops_and_keeps_the_last_checkpoint(data, tmp_path, monkeypatch):
    stopped = interrupt(monkeypatch, tiny_recipe(), data, tmp_path / "run", 16)
    checkpoint = (stopped.folder / STATE).read_bytes()
    monkeypatch.setattr(Trainer, "rate", lambda self, step: 1e30)
    with pytest.raises(ReidError, match=r"NaN.*training diverged.*optimizer\.lr"):
        loop.resume(stopped)
    assert (stopped.folder / STATE).read_bytes() == checkpoint
    assert not (stopped.folder / WEIGHTS).exists()


@pytest.mark.parametrize("validation", [0, 0.25])
def test_finite_weights_that_give_no_embeddings_stop_the_run(data, tmp_path, monkeypatch, validation):
    step = Trainer.step

    def spoil_the_running_means(self):  # the loss does not see them, since training uses the batch's own
        losses = step(self)
        self.network.backbone.bn1.running_mean.fill_(-3e38)
        return losses

    monkeypatch.setattr(Trainer, "step", spoil_the_running_means)
    with pytest.raises(ReidError, match=r"gives embeddings.*training diverged.*optimizer\.lr"):
        loop.train(tiny_recipe("schedule.steps=2", f"validation={validation}", network="edge"), data, tmp_path)
    assert not list(tmp_path.glob("*.safetensors"))


@pytest.mark.parametrize("weight", [float("nan"), 1e30], ids=["NaN", "a length that overflows"])
def test_a_diverged_run_is_called_that_wherever_it_is_used(cli, made, data, tmp_path, weight):
    network = lively_network(network="edge")
    for projection in network.projections:
        projection[1].bias.data.fill_(weight)
    run = run_with(network, made.run("edge"), tmp_path / "run")
    for command in (
        ("evaluate", run, "--data", data),
        ("build", run),
        ("build", run, "--fp16"),
        ("build", run, "--int8"),
    ):
        result = cli(*command)
        assert not result.ok
        assert "training diverged. Train again with a lower optimizer.lr" in result.err
        assert "--fp16" not in result.err


@pytest.mark.parametrize(("precision", "remedy"), [("fp32", "training diverged"), ("fp16", "without --fp16")])
def test_only_a_low_precision_engine_blames_its_precision(bundles, monkeypatch, precision, remedy):
    engine = reid_fast.load(bundles[precision], "cpu")
    monkeypatch.setattr(engine, "_forward", lambda pixels, codes: np.full((1, engine.dimension), np.nan))
    with pytest.raises(ReidError, match=remedy):
        engine.embed([np.zeros((9, 9), np.uint8)])


def test_names_that_are_not_utf8_train_resume_and_build(made, data, tmp_path, monkeypatch):
    home = tmp_path / os.fsdecode("José".encode("latin-1"))
    people, teacher = shutil.copytree(data, home / "people"), shutil.copytree(made.run("edge"), home / "teacher")
    for person in list(people.glob("train/*/*")):
        person.rename(person.with_name(person.name + os.fsdecode(b"\xe9")))
    extra = ExtraInputs(teacher=str(teacher))
    stopped = interrupt(monkeypatch, tiny_recipe("schedule.steps=4", network="edge"), people, home / "run", 3, extra)
    assert (stopped.metadata.data, stopped.metadata.extra_inputs) == (str(people), extra)
    assert set(stopped.metadata.validation_identities) < set(identities_of(read_dataset(people).train))

    command = [sys.executable, "-m", "reid_fast.train", "--resume", "--out", stopped.folder]
    strict = environment(PYTHONIOENCODING="utf-8:strict")  # as in a locale such as en_US.UTF-8
    resumed = subprocess.run(command, env=strict, capture_output=True, check=False)
    assert (resumed.returncode, resumed.stdout) == (0, os.fsencode(stopped.folder) + b"\n"), resumed.stderr
    assert b"steps 3 to 4" in resumed.stderr

    build_bundle(stopped.folder, home / "bundle", Options(backend="cpu"))
    image = next(people.rglob("*.png"))
    engine, reference = (reid_fast.load(home / name, "cpu").embed(image, "visible") for name in ("bundle", "run"))
    np.testing.assert_allclose(engine, reference, atol=1e-2)


def test_a_visible_only_set_trains_with_the_published_optimiser_in_mixed_precision(data, tmp_path):
    root = shutil.copytree(data, tmp_path / "data", ignore=shutil.ignore_patterns("infrared"))
    recipe = tiny_recipe("schedule.steps=4", "optimizer.name=sgd", "precision=mixed", "model.start=zero")
    model = reid_fast.load(loop.train(recipe, root, tmp_path / "run").folder)
    assert evaluate(model, read_dataset(root).protocols)[0].queries == 15
    assert model.embed([np.zeros((9, 9, 3), np.uint8)]).shape == (1, 64)
    with pytest.raises(ReidError, match="for visible images only"):
        model.embed([np.zeros((9, 9), np.uint8)], modality="infrared")


def test_two_processes_cannot_share_a_folder(data, tmp_path):
    with exclusive(tmp_path), pytest.raises(ReidError, match="Another process"):
        loop.train(tiny_recipe(), data, tmp_path)


@pytest.mark.gpu
def test_training_on_a_gpu_goes_through_the_kernels(data):
    trainer = Trainer(tiny_recipe("precision=mixed"), read_dataset(data).train, torch.device("cuda"), False)
    trainer.step()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        assert trainer.step()["loss"].isfinite()
    expected = {f"reid_fast::{name}{side}" for name in ("nca", "mda", "pcl") for side in ("", "_backward")}
    assert expected <= {event.name for event in profile.events()}


@pytest.mark.gpu
@pytest.mark.parametrize("network", ["hff", "edge"])
def test_replayed_steps_train_as_eager_ones_do(data, network):
    def losses(replayed):
        trainer = Trainer(tiny_recipe(network=network), read_dataset(data).train, torch.device("cuda"), False)
        assert trainer._replay
        trainer._replay = trainer._replay if replayed else None
        with setting(torch.backends.cudnn, "deterministic", True):
            return torch.stack([trainer.step()["loss"] for _ in range(EAGER_STEPS + 6)])

    torch.testing.assert_close(losses(replayed=True), losses(replayed=False), rtol=1e-3, atol=0)


@each_network
def test_only_tfcnet_s_passes_need_the_host_which_a_cuda_graph_cannot_record(data, network):
    recipe, needs_host = tiny_recipe("loss.distil=1", network=network), set()
    trainer = Trainer(recipe, read_dataset(data).train, torch.device("cpu"), False)
    rows = trainer.sampler.rows(0)
    images, targets = 255 * torch.rand(len(rows), 3, *recipe.model.size), torch.randn(len(rows), 8)
    codes, labels = torch.from_numpy(trainer.codes[rows]), torch.from_numpy(trainer.sampler.labels[rows])
    strangers = labels[:, None] != torch.arange(trainer.sampler.classes)

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(op.tags)
            if waits or op == torch.ops.aten.lift_fresh.default:  # the latter makes a tensor of Python's values
                needs_host.add(op)
            return op(*args, **kwargs or {})

    with Watch():
        trainer.forward_and_backward(images, codes, labels, strangers, targets)
    assert bool(needs_host) == recipe.model.streams_per_modality, needs_host


def edge_run(data, folder, *overrides, **extra):
    recipe = tiny_recipe("validations=1", *overrides, network="edge")
    return loop.train_or_resume(recipe, data, folder, ExtraInputs(**{name: str(path) for name, path in extra.items()}))


def test_a_student_comes_to_rank_unlabelled_crops_as_its_teacher_does(made, data, tmp_path):
    teacher, crops = made.lively_run("tfcnet"), write_generated(tmp_path / "crops", train=20, test=0, images=1, seed=9)
    paths = sorted((crops / "train" / "visible").rglob("*.png"))

    def similarities(run):
        vectors = reid_fast.load(run).embed(paths, "visible")
        return np.corrcoef(vectors - vectors.mean(axis=0))[np.triu_indices(len(paths), 1)]

    gentle = "schedule.steps=60", "loss.distil=10", *(f"augment.{x}=0" for x in ("grey", "swap", "erase", "light"))
    taught = edge_run(data, tmp_path / "taught", *gentle, teacher=teacher, unlabelled=crops)
    alone = edge_run(data, tmp_path / "alone", *gentle)
    agreement = [np.corrcoef(similarities(run.folder), similarities(teacher))[0, 1] for run in (alone, taught)]
    assert agreement[1] > agreement[0] + 0.2
    with pytest.raises(ReidError, match="The earlier weights, the unlabelled crops or"):
        edge_run(data, tmp_path / "taught", *gentle, teacher=made.run("hff"))


def test_fine_tuning_starts_from_the_run_s_weights_and_recipe(cli, made, tmp_path):
    others, earlier = write_generated(tmp_path / "others", train=4, test=0, images=2, seed=5), made.run("edge")
    result = cli("train", "--finetune", earlier, "--data", others, "--steps", 2, "--set", "optimizer.lr=1e-9")
    assert result.ok, result.err
    before, after = (load_file(Path(run) / WEIGHTS)["backbone.conv1.0.weight"] for run in (earlier, result.out.strip()))
    torch.testing.assert_close(before, after)
    assert (
        "not that of"
        in cli("train", "--finetune", earlier, "--data", others, "--out", "b", "--set", "model.stripes=1").err
    )


def test_extra_inputs_that_cannot_work_are_refused(cli, run, data, tmp_path):
    shutil.copy(next(data.rglob("*.png")), tmp_path)
    edge = "train", "--recipe", RECIPES["edge"], "--data", data
    assert "Add --recipe edge" in cli("train", "--recipe", TINY, "--data", data, "--teacher", run).err
    assert "Give one with --teacher" in cli(*edge, "--unlabelled", data).err
    assert "either modality" in cli(*edge, "--teacher", run, "--unlabelled", tmp_path).err
    assert "may show its test people" in cli(*edge, "--teacher", run, "--unlabelled", data / "test").err
    assert "--set validation=0.25" in cli(*edge, "--teacher", run, "--set", "validation=0.5").err


def test_swapping_low_frequencies_is_what_a_fourier_transform_gives():
    images = 100 + 20 * torch.rand(2, 16, 8, 3, generator=torch.Generator().manual_seed(0))
    rng = SimpleNamespace(random=np.zeros, permutation=lambda count: np.array([1, 0]))
    spectra = torch.fft.rfft2(images, dim=(1, 2))
    low = np.s_[:, [0, 1, -1], :2]
    spectra[low] *= spectra[low].abs().flip(0) / spectra[low].abs()
    torch.testing.assert_close(_swap_low_frequencies(images, 1, rng), torch.fft.irfft2(spectra, dim=(1, 2)))


def test_the_starter_s_recipe_moves_all_but_the_stem(data):
    recipe = load_recipe(ROOT / "scripts" / "starter" / "recipe.toml", ["model.backbone=test_resnet", "precision=fp32"])
    trainer = Trainer(recipe, read_dataset(data).train, torch.device("cpu"), pretrained=False)
    losses = trainer.step()
    assert losses["loss"] == losses["contrast"]
    frozen = {name.split(".")[1] for name, weight in trainer.network.named_parameters() if weight.grad is None}
    assert frozen == {"conv1", "bn1", "layer1"}
