"""What the pictures show: the test images chosen, Grad-CAM, and the similarity between two images' pixels."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from matplotlib import rc_context
from torch import Tensor

from reid_fast.core.files import staged
from reid_fast.core.types import Pixels, Vectors, modality_codes
from reid_fast.data.dataset import Dataset, Sample
from reid_fast.data.preprocess import preprocess_batch
from reid_fast.evaluation.protocols import embed_samples, require_matchable, samples_of, score
from reid_fast.explain import figures
from reid_fast.models.trained import Reference

PICTURES = ("heatmaps.png", "embeddings.png", "alignment.png", "cmc.png")
_PEOPLE_IN_HEAT_MAPS, _PEOPLE_PLOTTED, _IMAGES_PER_PERSON = 4, 10, 40


def write_pictures(model: Reference, dataset: Dataset, folder: Path, overwrite: bool = False) -> list[Path]:
    """Write the `PICTURES`, and return their paths. The people drawn are the first by name, not the best matched.

    Args:
        model: The PyTorch network.
        dataset: Its first protocol supplies the images.
        folder: Where the pictures go.
        overwrite: Whether existing pictures may be replaced.
    """
    require_matchable(dataset.protocols)
    samples = samples_of(dataset.protocols)
    vectors = embed_samples(model, samples)
    row_of = {sample: row for row, sample in enumerate(samples)}

    trial = dataset.protocols[0].trials[0]
    pairs: list[tuple[Sample, Sample]] = []
    for identity, query in sorted({sample.identity: sample for sample in trial.query}.items()):
        match = next((s for s in trial.gallery if s.identity == identity and s != query), None)
        if match:
            pairs.append((query, match))
        if len(pairs) == _PEOPLE_PLOTTED:
            break
    both_ways = [ordered for pair in pairs[:_PEOPLE_IN_HEAT_MAPS] for ordered in (pair, pair[::-1])]
    heat = [grad_cam(model, sample, vectors[row_of[partner]]) for sample, partner in both_ways]
    plotted = []
    for query, _ in pairs:
        own = [sample for sample in samples if sample.identity == query.identity]
        plotted += own[:: math.ceil(len(own) / _IMAGES_PER_PERSON)]

    with rc_context({"text.parse_math": False}):  # a $ in an identity's name is no formula
        drawn = (
            figures.heat_maps([sample for sample, _ in both_ways], heat, model.size),
            figures.embedding_plot(plotted, vectors[[row_of[sample] for sample in plotted]]),
            figures.pixel_alignment(pairs[0], [pixel_cosines(model, p) for p in pairs], model.size),
            figures.cmc_curves(score(dataset.protocols, vectors)),
        )
        for name, figure in zip(PICTURES, drawn, strict=True):
            with staged(folder / name, overwrite) as draft:
                figure.savefig(draft, dpi=110)
    return [folder / name for name in PICTURES]


def _maps(model: Reference, sample: Sample) -> tuple[Tensor, dict[str, Tensor]]:
    """One image's embedding, and the maps on the way to it."""
    maps: dict[str, Tensor] = {}
    hooks = [
        module.register_forward_hook(lambda _, __, output, title=title: maps.update({title: output}))
        for title, module in model.network.maps(sample.modality).items()
    ]
    try:
        pixels = preprocess_batch([sample.path], model.size, [sample.modality])
        return model.descriptors(pixels, modality_codes([sample.modality]))[0], maps
    finally:
        for hook in hooks:
            hook.remove()


def grad_cam(model: Reference, sample: Sample, target: Vectors) -> dict[str, Pixels]:
    """Per stage, from 0 to 1, where the image supports its similarity to `target` (Selvaraju et al., 2017).

    Test identities have no classifier score, so the similarity stands in for it.
    """
    with torch.enable_grad():
        embedding, maps = _maps(model, sample)
        gradients = torch.autograd.grad(embedding @ torch.from_numpy(target).to(embedding), list(maps.values()))
    heat = {}
    for (title, activation), gradient in zip(maps.items(), gradients, strict=True):
        support = F.relu((gradient.mean(dim=(2, 3), keepdim=True) * activation.detach()).sum(dim=1))[0]
        heat[title] = (support / support.max().clamp(min=1e-20)).cpu().numpy()
    return heat


def pixel_cosines(model: Reference, pair: Sequence[Sample]) -> Pixels:
    """(H, W, H, W): each pixel of the first image's last ResNet stage against each of the second's, as PCL has it."""
    with torch.no_grad():
        last = max(title for title in model.network.maps(pair[0].modality) if title.startswith("stage"))
        first, second = (F.normalize(_maps(model, sample)[1][last][0], dim=0) for sample in pair)
    return np.asarray(torch.einsum("cij,ckl->ijkl", first, second).cpu())
