import numpy as np
import pytest

from reid_fast import ReidError
from reid_fast.evaluation.calibration import _pair
from reid_fast.formats.calibration import Calibration


def people(count, pictures, rng):
    vectors = rng.normal(size=(count, 1, 24)) + 0.8 * rng.normal(size=(count, pictures, 24))
    return (vectors / np.linalg.norm(vectors, axis=2, keepdims=True)).astype(np.float32)


def calibrated(count, rate):
    pair = _pair(
        "visible", "visible", {"visible": people(count, 4, np.random.default_rng(0))}, {"visible": np.arange(count)}
    )
    return Calibration(rate, count, [pair], {})


@pytest.mark.parametrize(("enrolled", "vectors", "rate"), [(1, 1, 0.01), (20, 4, 0.05), (50, 2, 0.1)])
def test_new_strangers_are_accepted_at_the_rate_asked_for(enrolled, vectors, rate):
    rng = np.random.default_rng(1)
    threshold = calibrated(200, rate).thresholds("visible", {"visible": np.full(enrolled, vectors)})["visible"]
    galleries = people(60 * enrolled, vectors, rng).reshape(60, -1, 24)
    achieved = ((galleries @ people(1000, 1, rng)[:, 0].T).max(axis=1) > threshold.score).mean()
    assert achieved == pytest.approx(rate, rel=0.3)
    assert 0.9 * threshold.low <= achieved <= threshold.high


def test_the_threshold_rises_with_people_and_vectors_and_fewer_people_widen_the_interval():
    def threshold(counts, held_out=200):
        return calibrated(held_out, 0.05).thresholds("visible", {"visible": np.array(counts)})["visible"]

    scores = [threshold(counts).score for counts in ([1], [4], [4] * 5, [40] * 5)]
    assert scores == sorted(set(scores))
    assert threshold([1], held_out=15).high > 1.2 * threshold([1]).high


def test_what_the_data_cannot_support_is_refused():
    with pytest.raises(ReidError, match=r"the lowest is 5.56%.* at least 24 people"):
        calibrated(10, 0.01).thresholds("visible", {"visible": np.ones(5, int)})
    with pytest.raises(ReidError, match="no infrared pictures with visible ones"):
        calibrated(10, 0.5).thresholds("infrared", {"visible": np.ones(1, int)})
