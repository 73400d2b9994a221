"""The onboard network: the first stages of a ResNet, for both modalities, and a few short stripes.

It has only dense convolutions and ReLU, which TensorRT and CPUs run in int8 without leaving it. docs/edge.md has the
measurements behind its shape.
"""

import math
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from reid_fast.core.types import Modality
from reid_fast.formats.networks import EdgeConfig
from reid_fast.models.network import Features, Network
from reid_fast.models.pretrained import create_resnet
from reid_fast.models.stripes import StripeProjections, check_stripes, pool_stripes


class Edge(Network):
    config: EdgeConfig

    def __init__(self, config: EdgeConfig, pretrained: bool = False) -> None:
        super().__init__()
        check_stripes(config.stripes, math.ceil(config.height / min(2 << config.stages, 16)))
        self.config, self.dimension = config, config.stripes * config.stripe_width
        self.backbone = create_resnet(config.backbone, 1, pretrained)
        for stage in range(config.stages + 1, 5):
            self.backbone.set_submodule(f"layer{stage}", nn.Identity())
        stages: list[dict[str, Any]] = self.backbone.feature_info
        channels = stages[config.stages]["num_chs"]
        self.projections = StripeProjections(channels, config.stripes, config.stripe_width)
        for name, weight in self.projections.named_parameters():
            if name.endswith("0.weight"):  # a projection that keeps distances lets the pretraining show at once
                nn.init.orthogonal_(weight)

    def forward(self, images: Tensor, modality: Tensor) -> Features:
        x = self.backbone.forward_features((images - self.mean) / self.std)
        stripes = self.projections(pool_stripes(x, self.config.stripes)[..., 0])
        return Features(F.normalize(stripes, dim=2).flatten(1), x.flatten(2).transpose(1, 2), stripes)

    def maps(self, modality: Modality) -> dict[str, nn.Module]:
        return {f"stage {k}": self.backbone.get_submodule(f"layer{k}") for k in range(1, self.config.stages + 1)}
