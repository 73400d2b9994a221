"""Where each track will be: Kalman filters in continuous time, with the camera's motion taken out.

A box is four coordinates: its centre's x and y, and the logarithms of its width and height. Each has a filter of its
own, with a position and a velocity. The noise of the centre is in box lengths (the longer side), so that near and far
people are treated alike.
"""

from typing import NamedTuple

import numpy as np

from reid_fast.core.types import Boxes
from reid_fast.onboard.tracking.camera_motion import Affine
from reid_fast.onboard.tracking.observations import Floats, Indices, Mask, Observations

# Standard deviations, for each coordinate.
_BOX_NOISE = np.array([0.025, 0.025, 0.12, 0.054])  # of a box at full strength
_DRIFT = np.array([0.046, 0.046, 0.2, 0.095])  # of the random walk in one second

_WEAK_BOX_NOISE = 2.0  # how many times that noise is added for a box of no strength
_ACCELERATION = 0.32  # the change of velocity in one second, as a share of the usual speed
_PARALLAX = 0.2  # the share of the camera's motion by which a person may move otherwise than the background
_VELOCITY_LIFETIME = 10.0  # seconds, after which an unseen person is not expected to be going the same way

# The usual speed across and down the picture, in box lengths a second, is learnt from the tracks.
_FIRST_SPEED, _LEAST_SPEED = np.array([0.5, 0.25]), np.array([0.3, 0.12])
_SPEED_SPAN = 3.0  # seconds

_DEGREES_OF_FREEDOM = 8.0  # of Student's t, whose heavy tails allow for sudden turns and bad boxes
_SIZE_WEIGHT = 0.6  # a detector's errors of size persist from frame to frame, so each counts for less
_SIZE_SPREAD = 0.5  # between unrelated boxes, in the logarithm of a side


class Measurements(NamedTuple):
    """M boxes, as the filters take them."""

    coordinates: Floats  # (M, 4)
    variances: Floats  # (M, 4)
    frame_area: int

    def take(self, rows: Indices) -> "Measurements":
        return Measurements(self.coordinates[rows], self.variances[rows], self.frame_area)


def measure(observations: Observations) -> Measurements:
    """The coordinates of a frame's boxes, and their noise."""
    starts, ends = observations.boxes[:, :2], observations.boxes[:, 2:]
    coordinates = np.concatenate([(starts + ends) / 2, np.log(ends - starts)], axis=1)
    doubt = _WEAK_BOX_NOISE * (1 - observations.strength)
    noise = _units(coordinates) * _BOX_NOISE * (1 + doubt[:, None])
    height, width = observations.frame_size
    return Measurements(coordinates, noise**2, height * width)


class Motion:
    """The filters of N tracks, which are addressed by their index.

    Args:
        noise: A factor on the process noise.
    """

    def __init__(self, noise: float) -> None:
        self._noise = noise
        self._squared_speed = _FIRST_SPEED**2
        # Position, velocity, the position's variance, their covariance, and the velocity's variance.
        self._state = np.zeros((5, 0, 4))

    def add(self, measurements: Measurements) -> None:
        """Start a track at each box, with an unknown velocity."""
        state = np.zeros((5, len(measurements.coordinates), 4))
        position, _, variance, _, velocity_variance = state
        position[:], variance[:] = measurements.coordinates, measurements.variances
        velocity_variance[:] = (_units(position) * self._usual_speed()) ** 2
        self._state = np.concatenate([self._state, state], axis=1)

    def keep(self, kept: Mask) -> None:
        self._state = self._state[:, kept]

    def boxes(self, tracks: Indices) -> Boxes:
        centres, sides = self._state[0, tracks, :2], np.exp(self._state[0, tracks, 2:])
        return np.concatenate([centres - sides / 2, centres + sides / 2], axis=1)

    def uncertainty(self, tracks: Indices) -> Floats:
        """The standard deviation of each track's centre, as a share of its box's side, along the less certain axis."""
        position, variance = self._state[0, tracks], self._state[2, tracks]
        return np.asarray((np.sqrt(variance[:, :2]) / np.exp(position[:, 2:])).max(axis=1))

    def follow_camera(self, affine: Affine) -> None:
        """Move every track as the background has moved."""
        position, velocity, variance, _, _ = self._state
        linear, shift = affine[:, :2], affine[:, 2]
        # A long pan or zoom carries absent people ever further off. The limits keep their numbers finite.
        centres = (position[:, :2] @ linear.T + shift).clip(-1e6, 1e6)
        zoom = np.hypot(*linear.T).clip(1e-3, 1e3)
        variance[:, :2] += (_PARALLAX * (centres - position[:, :2])) ** 2
        position[:, :2] = centres
        position[:, 2:] = (position[:, 2:] + np.log(zoom)).clip(-3, 12)
        velocity[:, :2] = (velocity[:, :2] @ linear.T).clip(-1e6, 1e6)

    def predict(self, seconds: float) -> None:
        """Move every track on by this time."""
        position, velocity, variance, covariance, velocity_variance = self._state
        units = _units(position)
        acceleration = (units * (_ACCELERATION * self._usual_speed())) ** 2
        decay = np.exp(-seconds / _VELOCITY_LIFETIME)
        travel = _VELOCITY_LIFETIME * (1 - decay)  # nearly `seconds`, while that is short

        position += velocity * travel
        velocity *= decay
        variance += 2 * travel * covariance + travel**2 * velocity_variance + travel**3 / 3 * acceleration
        variance += (units * (self._noise * _DRIFT)) ** 2 * seconds
        covariance[:] = decay * (covariance + travel * velocity_variance) + travel**2 / 2 * acceleration
        velocity_variance[:] = decay**2 * velocity_variance + travel * acceleration

    def evidence(self, tracks: Indices, measurements: Measurements) -> Floats:
        """(tracks, boxes) log-likelihood ratios: that the box is the track's, against a box anywhere in the frame."""
        position, variance = self._state[0, tracks].T[:, :, None], self._state[2, tracks].T[:, :, None]
        spread = variance + measurements.variances.T[:, None]  # (4, tracks, boxes)
        error = (measurements.coordinates.T[:, None] - position) ** 2 / spread
        place, size = _log_density(error[:2], spread[:2]), _log_density(error[2:], spread[2:])
        return place + np.log(measurements.frame_area / (2 * np.pi)) + _SIZE_WEIGHT * (size + np.log(_SIZE_SPREAD**2))

    def correct(self, tracks: Indices, measurements: Measurements) -> None:
        """Take in one box for each of these tracks."""
        state = self._state[:, tracks]
        position, velocity, variance, covariance, velocity_variance = state
        innovation, spread = measurements.coordinates - position, variance + measurements.variances
        gain, velocity_gain = variance / spread, covariance / spread
        position += gain * innovation
        velocity += velocity_gain * innovation
        velocity_variance -= velocity_gain * covariance
        covariance *= 1 - gain
        variance *= 1 - gain
        self._state[:, tracks] = state

    def learn_speed(self, tracks: Indices, seconds: float) -> None:
        """Bring the usual speed closer to that of these tracks, which have been followed for `seconds` more."""
        if len(tracks):
            position, velocity = self._state[:2, tracks]
            squared_speed = ((velocity / _units(position))[:, :2] ** 2).mean(axis=0)
            self._squared_speed += (squared_speed - self._squared_speed) * min(seconds / _SPEED_SPAN, 0.2)

    def _usual_speed(self) -> Floats:
        """For each coordinate. A box's size has no velocity."""
        speed = np.zeros(4)
        speed[:2] = self._noise * np.maximum(np.sqrt(self._squared_speed), _LEAST_SPEED)
        return speed


def _units(coordinates: Floats) -> Floats:
    """The unit of each coordinate's noise: the box's length for its centre, and 1 for its size."""
    units = np.ones_like(coordinates)
    units[:, :2] = np.exp(np.maximum(coordinates[:, 2:3], coordinates[:, 3:]))
    return units


def _log_density(errors: Floats, variances: Floats) -> Floats:
    """Of Student's t in two dimensions, times 2 pi. `errors` are squared, and divided by their `variances`."""
    tails = np.log1p((errors[0] + errors[1]) / _DEGREES_OF_FREEDOM)
    return -0.5 * np.log(variances[0] * variances[1]) - (_DEGREES_OF_FREEDOM + 2) / 2 * tails
