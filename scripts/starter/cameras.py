"""Made-up scenes and cameras. A person is seen in many, so that neither says who they are.

Pictures are float32 RGB, HxWx3, from 0 to 1. An alpha is HxW, and 1 on the person.
"""

import cv2
import numpy as np

HEIGHT, WIDTH = 128, 64
LUMA = np.float32([0.299, 0.587, 0.114])


def log_uniform(rng, low, high):
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def from_hsv(hue, saturation, value):
    """An RGB colour. The hue is in degrees."""
    return cv2.cvtColor(np.float32([[[hue % 360, saturation, value]]]), cv2.COLOR_HSV2RGB)[0, 0]


def filled(colour):
    return np.tile(colour, HEIGHT * WIDTH).reshape(HEIGHT, WIDTH, 3)


def smooth_noise(rng, rows, columns):
    """HxW noise of about unit deviation, with that many independent rows and columns."""
    coarse = rng.standard_normal((rows, columns), np.float32)
    return cv2.resize(coarse, (WIDTH, HEIGHT), interpolation=cv2.INTER_CUBIC)


def _scene_colour(rng):
    saturation = rng.uniform(0, 0.15) if rng.random() < 0.45 else rng.uniform(0.1, 0.7)
    hue = rng.uniform(0, 140) if rng.random() < 0.6 else rng.uniform(0, 360)  # soil, brick and plants are common
    return from_hsv(hue, saturation, rng.uniform(0.15, 0.95))


def scene(rng):
    """A background: a few large surfaces, with clutter and straight edges on them."""
    picture = filled(_scene_colour(rng))
    for _ in range(rng.integers(3)):
        left, right = rng.integers(HEIGHT) + rng.integers(-20, 20, 2)
        corners = np.int32([(0, 0), (WIDTH, 0), (WIDTH, right), (0, left)])
        cv2.fillConvexPoly(picture, corners, _scene_colour(rng).tolist())
    if rng.random() < 0.5:
        palette = [_scene_colour(rng).tolist() for _ in range(4)]
        count, largest = int(log_uniform(rng, 5, 250)), log_uniform(rng, 2, 10)
        blobs = rng.random((count, 5)) * (WIDTH, HEIGHT, 1.5 * largest, largest, 180)
        for k, (x, y, across, down, angle) in enumerate(blobs.astype(int).tolist()):
            cv2.ellipse(picture, (x, y), (across, down), angle, 0, 360, palette[k % 4], -1)
    for _ in range(rng.integers(4)):
        start, end = rng.integers((-WIDTH, -HEIGHT), (2 * WIDTH, 2 * HEIGHT), (2, 2)).tolist()
        cv2.line(picture, start, end, _scene_colour(rng).tolist(), int(rng.integers(1, 6)))
    grain = rng.uniform(0, 0.15) * smooth_noise(rng, 6, 3) + log_uniform(rng, 0.01, 0.3) * smooth_noise(rng, 64, 24)
    return picture * (1 + grain[..., None])


def framed(picture, alpha, rng):
    """A picture and its alpha as a detector's imperfect box would cut them, and mirrored half of the time."""
    down = rng.uniform(0.88, 1.06)
    across = down * log_uniform(rng, 0.82, 1.15) * rng.choice([-1, 1])
    matrix = np.float32([[across, rng.normal(0, 0.02), 0], [0, down, 0]])
    centre = np.float32([WIDTH / 2, HEIGHT / 2])
    matrix[:, 2] = centre - matrix[:, :2] @ centre + rng.normal(0, 2.5, 2)
    size = WIDTH, HEIGHT
    return cv2.warpAffine(picture, matrix, size, borderMode=cv2.BORDER_REPLICATE), cv2.warpAffine(alpha, matrix, size)


def over(picture, alpha, background):
    return background + alpha[..., None] * (picture - background)


def through_visible_camera(picture, rng):
    """Uneven light, white balance, exposure, tone curve, saturation and haze. Gives uint8."""
    light = 1 + rng.uniform(0, 0.15) * smooth_noise(rng, 3, 2)
    gains = np.exp(rng.normal(0, 0.09, 3) + rng.normal(0.05, 0.26)).astype(np.float32)
    saturation = log_uniform(rng, 0.45, 1.6)
    mix = gains[:, None] * (saturation * np.eye(3, dtype=np.float32) + (1 - saturation) * LUMA)
    exposed = cv2.transform(picture * light[..., None], mix)
    levels = np.linspace(0, 1, 256)[:, None] ** (log_uniform(rng, 0.55, 1.7) * np.exp(rng.normal(0, 0.05, 3)))
    levels += rng.uniform(0, 1) * (levels * levels * (3 - 2 * levels) - levels)  # an S-curve
    black = rng.uniform(-0.08, 0.18) * rng.uniform(0.6, 1.4, 3)
    return _through_lens(cv2.LUT(to_bytes(exposed), to_bytes(black + (1 - black) * levels)[None]), rng)


def through_thermal_camera(picture, rng):
    """Gain, offset and tone curve, which a thermal camera changes with the scene. Gives one channel of uint8."""
    grey = picture @ LUMA
    gain, offset = log_uniform(rng, 0.6, 1.5), rng.normal(0, 0.08)
    levels = np.linspace(0, 1, 256) ** log_uniform(rng, 0.7, 1.4)
    return _through_lens(cv2.LUT(to_bytes(grey.mean() + gain * (grey - grey.mean()) + offset), to_bytes(levels)), rng)


def _through_lens(pixels, rng):
    """Distance or sharpening, and then noise."""
    if rng.random() < 0.5:
        scale = log_uniform(rng, 0.35, 1)
        small = cv2.resize(pixels, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
        pixels = cv2.resize(small, (WIDTH, HEIGHT))
    elif rng.random() < 0.6:
        amount = rng.uniform(0.3, 2)
        pixels = cv2.addWeighted(pixels, 1 + amount, cv2.GaussianBlur(pixels, (5, 5), 1.2), -amount, 0)
    noise = log_uniform(rng, 0.5, 5) * smooth_noise(rng, 80, 40)
    return np.clip(np.atleast_3d(pixels) + noise[..., None], 0, 255).astype(np.uint8)


def to_bytes(values):
    return (np.clip(values, 0, 1) * 255 + 0.5).astype(np.uint8)
