import json

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from reid_fast import ReidError
from reid_fast.evaluation import rank_metrics
from tests.helpers import SHARED, needs_real_data

RULES = ("market", "sysu", "llcm", "regdb")


@needs_real_data
@pytest.mark.parametrize("rule", RULES)
def test_equal_to_the_public_evaluators(rule):
    expected = json.loads((SHARED / "metrics" / "expected.json").read_text())[rule]
    m = rank_metrics(**np.load(SHARED / "metrics" / f"{rule}.npz"), rule=rule)
    got = {
        "rank1": m.cmc[0],
        "rank5": m.cmc[4],
        "rank10": m.cmc[9],
        "mean_ap": m.mean_ap,
        "mean_inp": m.mean_inp,
    }
    assert {name: got[name] for name in expected} == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(
    ("rule", "first_place", "ap", "inp"),
    [
        ("regdb", 1, (1 / 1 + 2 / 5) / 2, 2 / 5),
        ("market", 4, 1 / 4, 1 / 4),
        ("llcm", 3, 1 / 4, 1 / 4),
        ("sysu", 1, (1 / 1 + 2 / 4) / 2, 2 / 4),
    ],
)
def test_a_worked_example(rule, first_place, ap, inp):
    m = rank_metrics([[1, 2, 3, 4, 5]], ["a"], ["a", "b", "b", "c", "a"], [3], [3, 1, 1, 2, 1], rule=rule)
    assert (np.argmax(m.cmc) + 1, m.mean_ap, m.mean_inp) == pytest.approx((first_place, ap, inp))


def by_definition(distances, query_ids, gallery_ids, query_cameras, gallery_cameras, rule):
    for row, identity, camera in zip(distances, query_ids, query_cameras, strict=True):
        ranking = [(gallery_ids[i], gallery_cameras[i]) for i in sorted(range(len(row)), key=row.__getitem__)]
        if rule in ("market", "llcm"):
            ranking = [entry for entry in ranking if entry != (identity, camera)]
        if rule == "sysu":
            ranking = [entry for entry in ranking if (camera, entry[1]) != (3, 2)]
        people = [person for person, _ in ranking]
        if hits := [place for place, person in enumerate(people, 1) if person == identity]:
            counted = list(dict.fromkeys(people)) if rule in ("sysu", "llcm") else people
            yield (
                counted.index(identity),
                np.mean([n / place for n, place in enumerate(hits, 1)]),
                len(hits) / hits[-1],
            )


@given(st.integers(0, 2**32), st.integers(1, 9), st.integers(1, 40), st.sampled_from(RULES))
def test_equal_to_the_definition_with_ties(seed, queries, gallery, rule):
    rng = np.random.default_rng(seed)
    labels = [rng.integers(1, 5, size) for size in (queries, gallery, queries, gallery)]
    distances = rng.integers(0, 6, (queries, gallery)).astype(float)
    expected = list(by_definition(distances, *labels, rule))
    assume(expected)
    firsts, aps, inps = np.array(expected).T
    m = rank_metrics(distances, *labels, rule=rule)
    assert m.cmc[:20] == pytest.approx([np.mean(firsts <= k) for k in range(20)])
    assert (m.mean_ap, m.mean_inp, m.queries) == pytest.approx((aps.mean(), inps.mean(), len(expected)))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (([[0.1]], [1], [2], [1], [2]), "No query has a possible match"),
        (([[0.1]], [1], [1], [1], [1]), "No query has a possible match"),
        (([[np.nan]], [1], [1], [1], [2]), "NaN"),
        (([[0.1, 0.2]], [1, 2], [1], [1, 1], [2]), "one row per query"),
        (([[0.1]], [1], [1]), "needs cameras"),
        (([[0.1]], [1], [1], [1], [2], "cuhk"), "no rule"),
    ],
)
def test_bad_input(arguments, cause):
    with pytest.raises(ReidError, match=cause):
        rank_metrics(*arguments)
