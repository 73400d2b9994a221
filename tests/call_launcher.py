"""Call each function of the built launcher and compare it with its reference, on a GPU or the stand-in driver."""

import ctypes
import os
import sys

import torch

from reid_fast.kernels import decouple, nca, resize

TOLERANCE = {torch.float32: 2e-5, torch.float16: 4e-3}


class Map(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), *((name, ctypes.c_int32) for name in ("height", "width", "channels")))


def main(library, device):
    def call(name, dtype, *arguments):
        values = [ctypes.c_void_p(x.data_ptr()) if torch.is_tensor(x) else x for x in arguments]
        assert getattr(library, name)(int(dtype == torch.float16), *values, None) == 0

    def as_map(x):
        return ctypes.byref(Map(x.data_ptr(), *x.shape[2:], x.shape[1]))

    def check(got, want):
        assert (got - want).abs().max() <= TOLERANCE[got.dtype] * want.abs().max()

    # Channels in multiples of 16 take the aligned kernels, which exist in fp16.
    for dtype, odd in ((torch.float32, 1), (torch.float16, 1), (torch.float16, 0)):
        D, C = 144 - 14 * odd, 16 - 7 * odd

        def random(*shape, dtype=dtype):
            x = torch.randn(shape, device=device).to(dtype)
            return x.contiguous(memory_format=torch.channels_last) if x.dim() == 4 else x

        u, v, t, c, q = random(2, 5, D), random(2, 5, D), random(2, 5, D), random(2, D), random(D) / 8
        out, workspace = random(2, D), torch.empty(library.reid_nca_workspace(2, 5), dtype=torch.uint8, device=device)
        call("reid_nca", dtype, u, v, t, c, q, out, workspace, 2, 5, D)
        check(out, nca.nca_split_reference(*(x.double() for x in (u, v, t, c, q))))

        c, s, theta, out = random(3, 2 * D), random(3, 2 * D), random(3, 2), random(3, 2 * D)
        infrared = torch.tensor([[1], [0], [1]], dtype=torch.int32, device=device)
        call("reid_mda", dtype, c, s, theta, infrared, out, 3, 2 * D)
        check(out, decouple.decouple_reference(c.double(), s.double(), theta.double(), infrared > 0))

        a, b, x, out = random(2, 5 * C, 5, 4), random(2, C, 2, 3), random(2, D, 3, 2), random(2, D + C, 3, 2)
        call("reid_resize_concat", dtype, as_map(a), as_map(x), C, out, 2)
        check(out, resize.resize_concat_reference(a.double(), x.double(), C))
        for second in (b, None):
            out = random(2, D, 3, 2)
            call("reid_resize_add", dtype, as_map(x), as_map(a), None if second is None else as_map(b), out, 2)
            check(out, resize.resize_add_reference(x.double(), a.double(), None if second is None else b.double()))


if __name__ == "__main__":
    if standing_in := "STANDIN_KERNELS" in os.environ:
        import driver

        driver.LIBRARY.cuCtxPushCurrent(None)
    main(ctypes.CDLL(sys.argv[1]), "cpu" if standing_in else "cuda")
    if standing_in:
        assert [name.endswith("_aligned") for name in driver.launched] == [False] * 12 + [True] * 6
