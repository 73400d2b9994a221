"""The ResNet and the ViT that timm supplies."""

from typing import Any

import timm
from timm.models.resnet import ResNet
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn

from reid_fast.core.errors import ReidError

MEAN = timm.data.IMAGENET_DEFAULT_MEAN
STD = timm.data.IMAGENET_DEFAULT_STD


def create_resnet(name: str, last_stride: int, pretrained: bool) -> ResNet:
    """A ResNet without its classifier.

    Args:
        name: timm's name for it.
        last_stride: 2 as usual, or 1 to keep the fourth stage's map as large as the third's.
        pretrained: Load its ImageNet weights.
    """
    resnet = _create(name, ResNet, "model.backbone", pretrained)
    if last_stride == 1:
        for module in resnet.layer4[0].modules():
            if isinstance(module, nn.Conv2d):
                module.stride = (1, 1)
            elif isinstance(module, nn.AvgPool2d):  # the shortcut of the ResNet-D family
                module.kernel_size = module.stride = 1
    return resnet


def resnet_stages(resnet: ResNet, images: Tensor) -> list[Tensor]:
    """The output of each of the four stages, for normalised (B, 3, H, W) images."""
    maps = [resnet.maxpool(resnet.act1(resnet.bn1(resnet.conv1(images))))]
    for stage in range(1, 5):
        maps.append(resnet.get_submodule(f"layer{stage}")(maps[-1]))
    return maps[1:]


def resnet_blocks(resnet: ResNet) -> list[nn.Module]:
    """The residual blocks of all its stages."""
    return [block for stage in range(1, 5) for block in resnet.get_submodule(f"layer{stage}").children()]


def create_vit(name: str, depth: int, pretrained: bool) -> VisionTransformer:
    """A vision transformer without its classifier.

    Args:
        name: timm's name for it.
        depth: How many layers it must have at least.
        pretrained: Load its ImageNet weights.
    """
    vit = _create(name, VisionTransformer, "model.transformer", pretrained)
    if depth > len(vit.blocks):
        raise ReidError(f"{name} has {len(vit.blocks)} layers. Set model.depth to that or less.")
    return vit


def _create(name: str, kind: type, key: str, pretrained: bool) -> Any:
    remedy = f"Set {key} to one of timm's {kind.__name__} models."
    if not timm.is_model(name):
        raise ReidError(f"timm has no model {name!r}. {remedy}")
    try:
        model = timm.create_model(name, pretrained=pretrained, num_classes=0)
    except (OSError, RuntimeError) as error:
        raise ReidError(
            f"The pretrained weights of {name} could not be loaded ({error}). Check the name and the "
            "connection to huggingface.co, or train from scratch with --set model.pretrained=false."
        ) from error
    if not isinstance(model, kind):
        raise ReidError(f"{name} is a {type(model).__name__}. {remedy}")
    return model
