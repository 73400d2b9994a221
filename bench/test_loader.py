"""Augmented crops a second on one core, against the torchvision pipeline that the public trainers use."""

import numpy as np
import pytest
import torch
from torchvision import transforms

from reid_fast.data.generated import generated_set
from reid_fast.data.layouts import read_dataset
from reid_fast.formats.recipe_files import load_recipe
from reid_fast.models.pretrained import MEAN, STD
from reid_fast.training.augment import augment
from reid_fast.training.batches import PairSampler, decode_once


@pytest.fixture
def one_core():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.mark.parametrize("name", ["hff", "hff-quick"])
def test_loader(name, one_core, timer, record):
    """Both start from images that are decoded and resized already, as the public trainers' caches are."""
    recipe, samples = load_recipe(name), read_dataset(generated_set()).train
    size, settings = recipe.model.size, recipe.augment
    pixels, sampler, rng = decode_once(samples, size), PairSampler(samples, recipe.batch, 0), np.random.default_rng(0)
    colour = [transforms.ColorJitter(settings.light, settings.light), transforms.RandomGrayscale(settings.grey)]
    peer = transforms.Compose(
        [
            transforms.ToPILImage(),
            transforms.RandomCrop(size, padding=round(settings.shift * size[1])),
            transforms.RandomHorizontalFlip(),
            *(colour if settings.light else []),
            transforms.ToTensor(),
            transforms.Normalize(MEAN, STD),
            transforms.RandomErasing(settings.erase),
        ]
    )
    mean, std = (255 * torch.tensor(values).view(3, 1, 1) for values in (MEAN, STD))

    def rows():
        return pixels[sampler.rows(int(rng.integers(1000)))]

    calls = {
        "torchvision and PIL": lambda: torch.stack([peer(image) for image in rows()]),
        "reid-fast": lambda: augment(torch.from_numpy(rows()), settings, rng).sub_(mean).div_(std),
    }
    assert calls["reid-fast"]().shape == calls["torchvision and PIL"]().shape
    rates = {path: 1e3 * sampler.batch_size / time["ms"] for path, time in timer.race(calls).items()}
    record("Loader", {"Recipe": name, "Size": f"{size[0]}x{size[1]}", **{k: round(rate) for k, rate in rates.items()}})
    assert rates["reid-fast"] >= 2000
