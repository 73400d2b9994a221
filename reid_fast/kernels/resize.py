"""TFCNet's S: linear interpolation along channels, height and width, fused with what follows it.

    resize_concat(a, b) = [S(a) ; b]     (equations 6 and 7)          resize_add(x, a, b) = x + S(a) + S(b)     (9)

Maps are (B, C, H, W) with any strides, so tokens and channels-last maps are read where they lie. Results are
channels last. Sample positions are torch's with align_corners=False, in exact integer arithmetic.
"""

from typing import Any, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor

from reid_fast.kernels.support import (
    ALL_REGISTERS,
    Int,
    Pointer,
    Tile,
    ceil_div,
    check_on_first_use,
    jit,
    launch,
    tl,
    uses_triton,
)

BLOCK_P, BLOCK_C = 16, 64
MAX_SIDE = 32767  # keeps the positions' arithmetic within int32

# A network has few shapes, and dividing by a constant takes a fraction of the instructions, so sizes are compiled in.
# aot.py overrides this: its kernels have to serve every shape.
Constant: TypeAlias = tl.constexpr


def resize_reference(a: Tensor, size: tuple[int, ...]) -> Tensor:
    return a if a.shape[1:] == size else F.interpolate(a[:, None], size, mode="trilinear", align_corners=False)[:, 0]


def resize_concat_reference(a: Tensor, b: Tensor, channels: int) -> Tensor:
    """a is resized to `channels` and to b's height and width."""
    return torch.cat([resize_reference(a, (channels, *b.shape[2:])), b], dim=1)


def resize_add_reference(x: Tensor, a: Tensor, b: Tensor | None = None) -> Tensor:
    """a, and b if given, are resized to x's shape."""
    x = x + resize_reference(a, x.shape[1:])
    return x if b is None else x + resize_reference(b, x.shape[1:])


def resize_concat(a: Tensor, b: Tensor, channels: int) -> Tensor:
    """`resize_concat_reference`, through the kernels on a GPU."""
    return (resize_concat_fused if uses_triton(a) else resize_concat_reference)(a, b, channels)


def resize_add(x: Tensor, a: Tensor, b: Tensor | None = None) -> Tensor:
    """`resize_add_reference`, through the kernels on a GPU."""
    return (resize_add_fused if uses_triton(a) else resize_add_reference)(x, a, b)


def resize_concat_fused(a: Tensor, b: Tensor, channels: int) -> Tensor:
    _check(a, b)
    return _concat(a, b, channels)


def resize_add_fused(x: Tensor, a: Tensor, b: Tensor | None = None) -> Tensor:
    _check(x, a, a if b is None else b)
    return _add(x, a, b)


def _check(*maps: Tensor) -> None:
    torch._check(
        all(x.dim() == 4 and x.shape[0] == maps[0].shape[0] and max(x.shape[1:]) <= MAX_SIDE for x in maps),
        lambda: f"The resize takes (B, C, H, W) maps of one batch size, with no side over {MAX_SIDE}",
    )


@jit
def taps(o: Tile, size_in: Int, size_out: Int) -> tuple[Tile, Tile, Tile]:
    """The two inputs that output position o lies between, and the second one's weight."""
    position = tl.maximum((2 * o + 1) * size_in - size_out, 0)
    first = position // (2 * size_out)
    return first, tl.minimum(first + 1, size_in - 1), (position % (2 * size_out)).to(tl.float32) / (2 * size_out)


@jit
def _blend_pixels(
    a: Pointer, h: Tile, w: Tile, inside: Tile, H: Int, W: Int, a_H: Int, a_W: Int, a_h: Int, a_w: Int
) -> Tile:
    """The channels that `a` points to, resized to H x W. A corner with no weight is not read."""
    h0, h1, along_h = taps(h, a_H, H)
    w0, w1, along_w = taps(w, a_W, W)
    total = tl.zeros(inside.shape, tl.float32)
    for corner in tl.static_range(4):
        weight = (along_h if corner & 2 else 1 - along_h) * (along_w if corner & 1 else 1 - along_w)
        offset = (h1 if corner & 2 else h0) * a_h + (w1 if corner & 1 else w0) * a_w
        total += weight * tl.load(a + offset, inside & (weight > 0), 0.0).to(tl.float32)
    return total


@jit
def _pick(window: Tile, place: Tile, weight: Tile) -> Tile:
    """These columns of the window, times their weights. Those outside it give zero."""
    is_within = (place >= 0) & (place < window.shape[1])
    columns = tl.broadcast_to(tl.where(is_within, place, 0), window.shape)
    return tl.where(is_within, weight * tl.gather(window, columns, 1), 0.0)


@jit
def _sample(
    a: Pointer, first_c: Int, h: Tile, w: Tile, C: Int, H: Int, W: Int,
    a_C: Int, a_H: Int, a_W: Int, a_c: Int, a_h: Int, a_w: Int, BLOCK_C: tl.constexpr,
) -> Tile:  # fmt: skip
    """S(a) at these pixels of a C x H x W map, for the block of channels from `first_c`.

    Loading each output's own two channels would take one instruction a value. So whole windows of a's channels are
    loaded, 16 bytes at a time, and the outputs pick theirs from registers.
    """
    column = tl.arange(0, BLOCK_C)[None, :]
    c = first_c + column
    if a_C == C:
        total = _blend_pixels(a + c * a_c, h, w, (h < H) & (c < C), H, W, a_H, a_W, a_h, a_w)
    else:
        c0, c1, along_c = taps(c, a_C, C)
        # Triton makes wide loads only where it can see that a window's ends are multiples of 16.
        start = taps(first_c, a_C, C)[0] // 16 * 16
        end = tl.minimum(taps(first_c + BLOCK_C - 1, a_C, C)[1] // 16 * 16 + 16, a_C)
        total = tl.zeros((h.shape[0], BLOCK_C), tl.float32)
        for first in range(start, end, BLOCK_C):
            k = first + column
            window = _blend_pixels(a + k * a_c, h, w, (h < H) & (k < end), H, W, a_H, a_W, a_h, a_w)
            total += _pick(window, c0 - first, 1 - along_c) + _pick(window, c1 - first, along_c)
    return total


@jit
def _tile(C: Int, H: Int, W: Int, BLOCK_P: tl.constexpr, BLOCK_C: tl.constexpr) -> tuple[Int, Tile, Tile, Tile, Int]:
    """This program's image, its pixels with their rows and columns, and its first channel.

    Programs that start together take the channels of the same pixels, which lie together in memory.
    """
    program = tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)
    channel_blocks, pixel_blocks = (C + BLOCK_C - 1) // BLOCK_C, (H * W + BLOCK_P - 1) // BLOCK_P
    image = (program // channel_blocks // pixel_blocks).to(tl.int64)
    pixel = program // channel_blocks % pixel_blocks * BLOCK_P + tl.arange(0, BLOCK_P)[:, None]
    return image, pixel, pixel // W, pixel % W, program % channel_blocks * BLOCK_C


@jit
def _concat_kernel(
    a: Pointer, b: Pointer, out: Pointer, C: Constant, H: Constant, W: Constant,
    a_C: Constant, a_H: Constant, a_W: Constant, a_b: Int, a_c: Int, a_h: Int, a_w: Int,
    b_C: Constant, b_b: Int, b_c: Int, b_h: Int, b_w: Int,
    BLOCK_P: tl.constexpr, BLOCK_C: tl.constexpr,
) -> None:  # fmt: skip
    """Each program writes one block of S(a)'s channels, and the same block of b's."""
    image, pixel, h, w, first_c = _tile(max(C, b_C), H, W, BLOCK_P, BLOCK_C)
    c = first_c + tl.arange(0, BLOCK_C)[None, :]
    copied = tl.load(b + image * b_b + c * b_c + h * b_h + w * b_w, (h < H) & (c < b_C))
    resized = _sample(a + image * a_b, first_c, h, w, C, H, W, a_C, a_H, a_W, a_c, a_h, a_w, BLOCK_C)
    out += (image * H * W + pixel) * (C + b_C) + c
    tl.store(out, resized, (h < H) & (c < C))
    tl.store(out + C, copied.to(tl.float32), (h < H) & (c < b_C))


@jit
def _add_kernel(
    x: Pointer, a: Pointer, b: Pointer, out: Pointer,
    C: Constant, H: Constant, W: Constant, x_b: Int, x_c: Int, x_h: Int, x_w: Int,
    a_C: Constant, a_H: Constant, a_W: Constant, a_b: Int, a_c: Int, a_h: Int, a_w: Int,
    b_C: Constant, b_H: Constant, b_W: Constant, b_b: Int, b_c: Int, b_h: Int, b_w: Int,
    HAS_B: tl.constexpr, BLOCK_P: tl.constexpr, BLOCK_C: tl.constexpr,
) -> None:  # fmt: skip
    image, pixel, h, w, first_c = _tile(C, H, W, BLOCK_P, BLOCK_C)
    c = first_c + tl.arange(0, BLOCK_C)[None, :]
    inside = (h < H) & (c < C)
    total = tl.load(x + image * x_b + c * x_c + h * x_h + w * x_w, inside, 0.0).to(tl.float32)
    total += _sample(a + image * a_b, first_c, h, w, C, H, W, a_C, a_H, a_W, a_c, a_h, a_w, BLOCK_C)
    if HAS_B:
        total += _sample(b + image * b_b, first_c, h, w, C, H, W, b_C, b_H, b_W, b_c, b_h, b_w, BLOCK_C)
    tl.store(out + (image * H * W + pixel) * C + c, total, inside)


@jit
def _reader(i: Tile, number: Int, size_in: Int, size_out: Int) -> tuple[Tile, Tile]:
    """One of the outputs that can read input i, by its number among them, and the weight with which it does."""
    edge = (2 * i - 1) * size_out - size_in  # `taps`, solved for the output that lies on input i - 1
    o = tl.where(edge < 0, 0, edge // (2 * size_in) + 1) + number
    first, second, along = taps(o, size_in, size_out)
    return o, tl.where(o < size_out, tl.where(first == i, 1 - along, 0.0) + tl.where(second == i, along, 0.0), 0.0)


@jit
def _backward_kernel(
    g: Pointer, da: Pointer, C: Constant, H: Constant, W: Constant, g_C: Constant, g_H: Constant, g_W: Constant,
    g_b: Int, g_c: Int, g_h: Int, g_w: Int, readers_c: Constant, readers_h: Constant, readers_w: Constant,
    BLOCK_P: tl.constexpr, BLOCK_C: tl.constexpr,
) -> None:  # fmt: skip
    """Each input gathers from the outputs that read it, so there are no atomics and every run gives the same."""
    image, pixel, h, w, first_c = _tile(C, H, W, BLOCK_P, BLOCK_C)
    c = first_c + tl.arange(0, BLOCK_C)[None, :]
    inside = (h < H) & (c < C)
    total = tl.zeros((BLOCK_P, BLOCK_C), tl.float32)
    for number in range(readers_h * readers_w):
        o_h, by_h = _reader(h, number // readers_w, H, g_H)
        o_w, by_w = _reader(w, number % readers_w, W, g_W)
        for number_c in range(readers_c):
            if g_C == C:  # written out, so that the loads are wide
                o_c, weight = c, by_h * by_w
            else:
                o_c, by_c = _reader(c, number_c, C, g_C)
                weight = by_h * by_w * by_c
            source = g + image * g_b + o_h * g_h + o_w * g_w + o_c * g_c
            total += weight * tl.load(source, inside & (weight > 0), 0.0).to(tl.float32)
    tl.store(da + (image * H * W + pixel) * C + c, total, inside)


def _channels_last(like: Tensor, channels: int, height: int, width: int, dtype: torch.dtype) -> Tensor:
    return like.new_empty((like.shape[0], height, width, channels), dtype=dtype).permute(0, 3, 1, 2)


def _grid(images: int, channels: int, height: int, width: int) -> tuple[int, int]:
    return images * ceil_div(height * width, BLOCK_P), ceil_div(channels, BLOCK_C)


def _concat_output(a: Tensor, b: Tensor, channels: int) -> Tensor:
    return _channels_last(b, channels + b.shape[1], b.shape[2], b.shape[3], torch.promote_types(a.dtype, b.dtype))


@torch.library.custom_op("reid_fast::resize_concat", mutates_args=())
def _concat(a: Tensor, b: Tensor, channels: int) -> Tensor:
    check_on_first_use(resize_concat_fused, resize_concat_reference, _concat_example, a.device, a.dtype)
    out, (B, b_C, H, W) = _concat_output(a, b, channels), b.shape
    sizes = channels, H, W, *a.shape[1:], *a.stride(), b_C, *b.stride()
    launch(_concat_kernel, _grid(B, max(channels, b_C), H, W), a, b, out, *sizes, BLOCK_P, BLOCK_C)
    return out


def _add_output(x: Tensor, a: Tensor, b: Tensor | None) -> Tensor:
    dtype = torch.promote_types(torch.promote_types(x.dtype, a.dtype), (a if b is None else b).dtype)
    return _channels_last(x, x.shape[1], x.shape[2], x.shape[3], dtype)


@torch.library.custom_op("reid_fast::resize_add", mutates_args=())
def _add(x: Tensor, a: Tensor, b: Tensor | None) -> Tensor:
    check_on_first_use(resize_add_fused, resize_add_reference, _add_example, a.device, a.dtype)
    out, maps = _add_output(x, a, b), (x, a, a if b is None else b)
    sizes = [number for m in maps for number in (*m.shape[1:], *m.stride())]
    launch(_add_kernel, _grid(*x.shape), *maps, out, *sizes, b is not None, BLOCK_P, BLOCK_C)
    return out


def _gradient(g: Tensor, channels: int, height: int, width: int) -> Tensor:
    return _channels_last(g, channels, height, width, g.dtype)


@torch.library.custom_op("reid_fast::resize_backward", mutates_args=())
def _backward(g: Tensor, channels: int, height: int, width: int) -> Tensor:
    da = _gradient(g, channels, height, width)
    sides = zip(da.shape[1:], g.shape[1:], strict=True)
    # The most outputs that read one input, along each axis.
    readers = [1 if size_out == size_in else ceil_div(2 * size_out, size_in) for size_in, size_out in sides]
    sizes = *da.shape[1:], *g.shape[1:], *g.stride(), *readers
    launch(_backward_kernel, _grid(*da.shape), g, da, *sizes, BLOCK_P, BLOCK_C, maxnreg=ALL_REGISTERS)
    return da


def _unresize(g: Tensor, shape: torch.Size) -> Tensor:
    return g if g.shape == shape else _backward(g, *shape[1:])


def _save_shapes(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.shapes = [x.shape if isinstance(x, Tensor) else None for x in inputs]


def _differentiate_concat(ctx: Any, g: Tensor) -> tuple[Tensor | None, ...]:
    channels = g.shape[1] - ctx.shapes[1][1]
    return _unresize(g[:, :channels], ctx.shapes[0]), g[:, channels:], None


def _differentiate_add(ctx: Any, g: Tensor) -> tuple[Tensor | None, ...]:
    return tuple(None if shape is None else _unresize(g, shape) for shape in ctx.shapes)


def _concat_example(random: Any) -> tuple[Any, ...]:
    return random(2, 48, 5, 4), random(2, 16, 3, 2), 144


def _add_example(random: Any) -> tuple[Any, ...]:
    return random(2, 144, 3, 2), random(2, 48, 5, 4), random(2, 160, 2, 2)


_concat.register_fake(_concat_output)
_add.register_fake(_add_output)
_backward.register_fake(_gradient)
_concat.register_autograd(_differentiate_concat, setup_context=_save_shapes)
_add.register_autograd(_differentiate_add, setup_context=_save_shapes)
