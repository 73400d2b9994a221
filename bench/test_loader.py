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

    def theirs(batch):
        return torch.stack([peer(image) for image in batch])

    def ours(batch):
        return augment(torch.from_numpy(batch), settings, rng).sub_(mean).div_(std)

    def random_batch():
        return pixels[sampler.rows(int(rng.integers(1000)))]

    # Both are random, so only their statistics can agree. These are in standard deviations of ImageNet.
    torch.manual_seed(0)
    batch = np.concatenate([random_batch() for _ in range(4)])
    got, expected = ours(batch), theirs(batch)
    assert got.shape == expected.shape
    torch.testing.assert_close(torch.std_mean(got), torch.std_mean(expected), atol=0.15, rtol=0)

    times = timer.race(
        {"torchvision and PIL": lambda: theirs(random_batch()), "reid-fast": lambda: ours(random_batch())}
    )
    rates = {path: round(1e3 * sampler.batch_size / time["ms"]) for path, time in times.items()}
    record("Loader", {"Recipe": name, "Size": f"{size[0]}x{size[1]}", **rates})
