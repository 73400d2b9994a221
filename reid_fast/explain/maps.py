"""What the pictures show: Grad-CAM, and the similarity between two images' pixels."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from reid_fast.core.types import Pixels, Vectors, modality_codes
from reid_fast.data.dataset import Sample
from reid_fast.data.preprocess import preprocess_batch
from reid_fast.models.trained import Reference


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
