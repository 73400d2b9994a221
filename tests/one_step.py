"""Take one training step, alone or under torchrun, and save the losses and the change in each weight.

The network is in eval mode and nothing is augmented, so that sharing the batch must make no difference.
Under torchrun, activations are also recomputed, which must make none either.
"""

import sys
from pathlib import Path

import torch
from safetensors.torch import save_file

from reid_fast.data.layouts import read_dataset
from reid_fast.training import ranks
from reid_fast.training.trainer import Trainer
from tests.helpers import lively_network, tiny_recipe

if __name__ == "__main__":
    network, data, out = sys.argv[1:]
    plain = [f"augment.{name}=0" for name in ("flip", "shift", "tint", "grey", "light", "erase", "swap")]
    recipe = tiny_recipe(*plain, "optimizer.name=sgd", "optimizer.lr=0.1", "schedule.warmup=0", network=network)
    with ranks.joined():
        trainer = Trainer(
            recipe, read_dataset(Path(data)).train, torch.device("cpu"), pretrained=False, recompute=ranks.count() > 1
        )
        trainer.network.eval().load_state_dict(lively_network(network=network).state_dict())
        before = {name: weight.detach().clone() for name, weight in trainer.modules.named_parameters()}
        losses = {name: ranks.mean(loss) for name, loss in trainer.step().items()}
        changes = {
            name: (weight.detach() - before[name]).contiguous() for name, weight in trainer.modules.named_parameters()
        }
        assert max(change.abs().max() for name, change in changes.items() if "backbone" in name) > 0.01
        if ranks.leads():
            save_file(losses | changes, out)
