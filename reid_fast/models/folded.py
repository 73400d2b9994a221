"""A network rewritten for inference: constants such as BatchNorm's statistics are folded into the weights.

ONNX graphs are exported from this form, and the `cuda` back end runs it.
"""

from collections.abc import Collection
from itertools import pairwise

from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from reid_fast.core.types import INFRARED
from reid_fast.formats.bundle import HEAD
from reid_fast.models.network import Network
from reid_fast.models.pretrained import ResNet


class Folded(nn.Module):
    """Named stages that run one after another, each in a precision of its own.

    Args:
        stages: In order, ending with `HEAD`. Each takes the list of tensors that the one before it gave and a (B, 1)
            mask of the infrared images, and gives a list. The first gets the images, and the last gives embeddings.
    """

    def __init__(self, stages: dict[str, nn.Module]) -> None:
        super().__init__()
        self.stages = nn.ModuleDict(stages)
        self.eval().requires_grad_(False)

    def to_fp16(self, except_stages: Collection[str]) -> "Folded":
        """Convert in place. The head stays in fp32: in fp16, normalising overflows and its epsilon rounds to zero.

        Args:
            except_stages: The names of further stages to keep in fp32.
        """
        for name, stage in self.stages.items():
            if name != HEAD and name not in except_stages:
                stage.half()
        return self

    def forward(self, images: Tensor, modality: Tensor) -> Tensor:
        """(B, H, W, 3) uint8 images and (B,) modality codes give (B, dimension) unit vectors."""
        values = [images]
        infrared = (modality == INFRARED)[:, None]
        for stage in self.stages.values():
            weight = next(stage.parameters(), None)
            if weight is not None:
                values = [value.to(weight.dtype) for value in values]
            values = stage(values, infrared)
        return values[0]


class FoldedResNet(nn.Module):
    """A ResNet with its BatchNorms and the input's standard deviation folded into its convolutions.

    The input's mean stays a subtraction: as a bias it would be wrong at the padded border.

    Args:
        resnet: In eval mode. It is changed in place, so pass a copy.
        network: Gives the input's mean and standard deviation.
    """

    def __init__(self, resnet: ResNet, network: Network) -> None:
        super().__init__()
        for parent in list(resnet.modules()):
            # In timm's ResNets, a BatchNorm registered right after a convolution is applied to its output.
            for (conv_name, conv), (norm_name, norm) in pairwise(list(parent.named_children())):
                if isinstance(conv, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d):
                    setattr(parent, conv_name, fuse_conv_bn_eval(conv, norm))
                    setattr(parent, norm_name, nn.Identity())
        first_conv = next(module for module in resnet.modules() if isinstance(module, nn.Conv2d))
        first_conv.weight.div_(network.std)
        self.resnet = resnet
        self.mean = nn.Parameter(network.mean.clone())

    def centre(self, images: Tensor) -> Tensor:
        """(B, H, W, 3) images to (B, 3, H, W), less the mean."""
        return images.permute(0, 3, 1, 2) - self.mean
