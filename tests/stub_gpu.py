"""Triton's real JIT, compiling for a chosen chip with no GPU: a stub driver names the chip, and nothing is launched."""

import triton
from triton.backends.compiler import GPUTarget

from reid_fast.kernels import attention, conv, crop, decouple, epilogue, mda, nca, norm, pcl, resize, stem
from reid_fast.kernels.support import overlap_options


class StubDriver:
    """The JIT keeps a cache for each device, so each chip is a device of its own."""

    chip = 87

    def get_current_device(self):
        return self.chip

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.chip, 32)


DRIVER = StubDriver()


def on_every_launch(call):
    """Have `call(kernel, arguments, options)` stand in for each launch, and skip the kernels' own first check."""
    triton.runtime.driver.set_active(DRIVER)
    for module in (attention, conv, crop, decouple, epilogue, mda, nca, norm, pcl, resize, stem):
        module.launch = lambda kernel, grid, *arguments, **options: call(kernel, arguments, options)
        module.check_on_first_use = lambda *_, **__: None


def jit(kernel, arguments, options):
    """What the JIT specialises and compiles for this launch. It is the same object for as long as its cache serves."""
    return kernel.run(*arguments, grid=(1,), warmup=True, **options, **overlap_options(kernel, divmod(DRIVER.chip, 10)))
