"""A run that was stopped at a given step."""

import pytest

from reid_fast.formats.run import NO_EXTRA_INPUTS, Run
from reid_fast.training import loop
from reid_fast.training.trainer import Trainer


def interrupt(monkeypatch, recipe, data, folder, at, extra=NO_EXTRA_INPUTS):
    step = Trainer.step

    def until(self):
        if self.done == at:
            raise KeyboardInterrupt
        return step(self)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Trainer, "step", until)
        loop.train(recipe, data, folder, extra)
    return Run.open(folder)
