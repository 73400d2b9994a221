"""Training on unlinked tracks."""

import json
from itertools import combinations

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from reid_fast.core.errors import ReidError
from reid_fast.core.types import MODALITIES
from reid_fast.data.dataset import Sample
from reid_fast.data.layouts import read_dataset
from reid_fast.formats.recipe import Batch
from reid_fast.formats.run import METRICS, WEIGHTS
from reid_fast.models.losses import TrainingSet
from reid_fast.models.network import Features
from reid_fast.models.registry import create_objective
from reid_fast.training import inputs, joining, loop
from reid_fast.training.batches import PairSampler
from reid_fast.training.tracks import UnlinkedTracks
from tests.helpers import RECIPES, each_network, python, tiny_recipe
from tests.interrupted import interrupt

WIDTH = 256


def joined(sightings, together=(), seed=0, noise=0.3):
    """The people found among (person, camera) tracks. Each camera adds far more to a vector than the person does."""
    rng = np.random.default_rng(seed)
    looks, cameras = rng.normal(size=(2, 50, WIDTH))
    names = [f"{k:03}" for k in range(len(sightings))]
    seen = {name: frozenset(names[a + b - k] for a, b in together if k in (a, b)) for k, name in enumerate(names)}
    samples = [Sample(None, name, "visible", camera) for name, (_, camera) in zip(names, sightings, strict=True)]
    views = [looks[person] + 3 * cameras[camera] + noise * rng.normal(size=WIDTH) for person, camera in sightings]
    tracks = UnlinkedTracks(samples, seen, steps=100)
    tracks.update(tracks.without_cameras(np.float32(views)))
    return tracks.people


def partition(labels):
    return sorted(np.flatnonzero(np.equal(labels, label)).tolist() for label in set(labels))


def test_a_person_s_tracks_are_joined_across_cameras():
    sightings = [(person, camera) for camera in range(3) for person in range(20)]
    assert partition(joined(sightings, noise=1).labels) == partition([person for person, _ in sightings])


def test_six_people_filed_as_36_tracks_of_one_camera_are_six():
    sightings = [(person, 0) for _ in range(6) for person in range(6)]
    assert partition(joined(sightings).labels) == partition([person for person, _ in sightings])


def test_twins_who_were_seen_together_are_kept_apart_and_told_apart():
    others = [(person, 0) for person in range(1, 20)]
    assert len(joined([(0, 0), (0, 0), *others])) == 20
    people = joined([(0, 0), (0, 0), *others], together=[(0, 1)])
    assert len(people) == 21
    assert people.strangers(np.array([0]))[0].tolist() == [False] + [True] * 20


def test_tracks_that_share_no_camera_are_not_told_apart():
    people = joined([(person, person % 2) for person in range(40)])
    lone = [track for track, label in enumerate(people.labels) if (people.labels == label).sum() == 1]
    strangers = people.strangers(np.array(lone))[:, lone]
    same_camera = np.equal.outer(*[np.array(lone) % 2] * 2)
    assert strangers.any()
    assert not strangers[~same_camera].any()


@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 2)), min_size=2, max_size=20), st.integers(0, 99))
def test_no_chain_of_links_joins_tracks_that_were_seen_together(sightings, seed):
    rng = np.random.default_rng(seed)
    together = [pair for pair in combinations(range(len(sightings)), 2) if rng.random() < 0.2]
    people = joined(sightings, together, seed)
    labels, strangers = people.labels, people.strangers(people.labels)
    assert all(labels[a] != labels[b] and strangers[a, labels[b]] and strangers[b, labels[a]] for a, b in together)
    assert not strangers[np.arange(len(labels)), labels].any()


def test_comparing_in_blocks_changes_nothing(monkeypatch):
    sightings = [(person % 13, person % 3) for person in range(50)]
    at_once = joined(sightings, [(0, 13), (5, 31)], noise=1).labels
    monkeypatch.setattr(joining, "_SIMILARITIES_AT_ONCE", 170)
    assert joined(sightings, [(0, 13), (5, 31)], noise=1).labels.tolist() == at_once.tolist()


def test_joined_tracks_are_paired_across_modalities_in_batches_of_the_same_size():
    samples = [Sample(None, str(track), MODALITIES[track % 2], 0) for track in range(4) for _ in range(3)]
    sampler = PairSampler(samples, Batch(identities=4, pairs=2), seed=0)
    sampler.relabel(np.array([0, 0, 2, 2]))
    first, second = sampler.rows(5).reshape(2, 8)
    assert sampler.labels[first].tolist() == sampler.labels[second].tolist()
    assert [{samples[row].modality for row in half} for half in (first, second)] == [{"infrared"}, {"visible"}]


@each_network
@pytest.mark.parametrize("has_both_modalities", [False, True])
def test_no_loss_feels_somebody_who_may_be_the_same_person(network, has_both_modalities):
    settings = ["loss.contrast=1"] if network != "tfcnet" else ["model.stripes=2"]
    recipe = tiny_recipe("loss.pcl=0", "loss.margin=3", "batch.pairs=1", *settings, network=network)
    torch.manual_seed(0)
    objective = create_objective(recipe, 16, TrainingSet(3, has_both_modalities))
    labels, parts = torch.arange(3).repeat(2), torch.randn(6, 2, 8)

    def gradient_of_the_others(parts, strangers):
        leaf = parts.clone().requires_grad_()
        loss = objective(Features(leaf.flatten(1), None, leaf), labels, strangers[labels])["loss"]
        return torch.autograd.grad(loss, leaf)[0][labels != 2]

    moved = torch.where(labels[:, None, None] == 2, parts.roll(1, 0), parts)
    everyone, all_but_the_third = (
        ~torch.eye(3, dtype=torch.bool),
        torch.tensor([[0, 1, 0], [1, 0, 0], [0, 0, 0]]).bool(),
    )
    torch.testing.assert_close(*(gradient_of_the_others(each, all_but_the_third) for each in (parts, moved)))
    assert not torch.allclose(*(gradient_of_the_others(each, everyone) for each in (parts, moved)))


@pytest.fixture
def tracks(data, tmp_path):
    """The 12 training people as 24 tracks, one in each modality."""
    rows = [f"{s.path},{s.identity},{s.modality},{MODALITIES.index(s.modality)}" for s in read_dataset(data).train]
    (tmp_path / "tracks.csv").write_text("\n".join(["path,track,modality,camera", *rows]))
    return tmp_path / "tracks.csv"


@each_network
def test_every_network_trains_on_tracks(network, tracks, tmp_path):
    run = loop.train(tiny_recipe("schedule.steps=2", "validation=0", network=network), tracks, tmp_path / "run")
    last = json.loads((run.folder / METRICS).read_text().splitlines()[-1])
    assert 2 <= last["people"] < 24


def test_resuming_within_a_round_keeps_its_links(tracks, tmp_path, monkeypatch):
    recipe = tiny_recipe("validation=0", network="edge")
    whole = loop.train(recipe, tracks, tmp_path / "whole")
    stopped = interrupt(monkeypatch, recipe, tracks, tmp_path / "stopped", at=17)
    loop.resume(stopped)
    for name in (WEIGHTS, METRICS):
        assert (stopped.folder / name).read_bytes() == (whole.folder / name).read_bytes()


@pytest.mark.full
def test_two_processes_train_on_tracks(tracks, tmp_path):
    launch = "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2", "-m", "reid_fast.train"
    result = python(*launch, "--recipe", RECIPES["edge"], "--data", tracks, "--out", tmp_path / "out")
    assert (tmp_path / "out" / WEIGHTS).is_file(), result.stderr


def test_too_many_tracks_are_refused(tracks, tmp_path, monkeypatch):
    monkeypatch.setattr(inputs, "MAX_TRACKS", 20)
    with pytest.raises(ReidError, match="24 training tracks, and at most 20"):
        loop.train(tiny_recipe(), tracks, tmp_path / "run")
