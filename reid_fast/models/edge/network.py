"""The onboard network: the first stages of a ResNet, for both modalities, and a few short stripes.

It has only dense convolutions and ReLU, so TensorRT and CPUs can run the whole backbone in int8.
"""

import math
from collections.abc import Sequence
from typing import Any, cast

import torch.nn.functional as F
from torch import Tensor, nn

from reid_fast.core.types import Modality
from reid_fast.formats.networks import EdgeConfig
from reid_fast.models.network import Features, Network, ParameterGroups
from reid_fast.models.pretrained import create_resnet, resnet_blocks
from reid_fast.models.stripes import StripeProjections, check_stripes, pool_stripes

_GREY = 115  # the mean of all three channels. With one for all, an int8 stem can read a picture's bytes as they are


class Edge(Network):
    """One set of weights for both modalities. `registry.create_network` describes the arguments."""

    config: EdgeConfig

    def __init__(
        self, config: EdgeConfig, modalities: Sequence[Modality], pretrained: bool = False, fused: bool = False
    ) -> None:
        super().__init__()
        self._last_stage = math.ceil(config.stages)
        stride = 8 if config.stages == 2 else 16  # of the last map, in input pixels
        check_stripes(config.stripes, math.ceil(config.height / stride))
        self.config = config
        self.mean.fill_(_GREY)
        self.dimension = config.stripes * config.stripe_width
        self.backbone = create_resnet(config.backbone, 1, pretrained)
        for stage in range(self._last_stage + 1, 5):
            self.backbone.set_submodule(f"layer{stage}", nn.Identity())
        last_blocks = cast(nn.Sequential, self.backbone.get_submodule(f"layer{self._last_stage}"))
        kept_share = config.stages - (self._last_stage - 1)
        del last_blocks[math.ceil(kept_share * len(last_blocks)) :]
        stages: list[dict[str, Any]] = self.backbone.feature_info
        channels = stages[self._last_stage]["num_chs"]
        self.projections = StripeProjections(channels, config.stripes, config.stripe_width)
        for module in self.projections.modules():
            if isinstance(module, nn.Linear):  # an orthogonal start preserves the pretrained features' distances best
                nn.init.orthogonal_(module.weight)

    def forward(self, images: Tensor, codes: Tensor) -> Features:
        x = self.backbone.forward_features((images - self.mean) / self.std)
        stripes = self.projections(pool_stripes(x, self.config.stripes)[..., 0])
        return Features(F.normalize(stripes, dim=2).flatten(1), x.flatten(2).transpose(1, 2), stripes)

    def parameter_groups(self) -> ParameterGroups:
        resnet = self.backbone
        return ParameterGroups(backbone=[resnet], stem=[resnet.conv1, resnet.bn1, resnet.get_submodule("layer1")])

    def blocks(self) -> list[nn.Module]:
        return resnet_blocks(self.backbone)

    def maps(self, modality: Modality) -> dict[str, nn.Module]:
        return {f"stage {k}": self.backbone.get_submodule(f"layer{k}") for k in range(1, self._last_stage + 1)}
