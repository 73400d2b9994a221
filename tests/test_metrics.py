import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from reid_fast import ReidError
from reid_fast.evaluation import metrics, rank_metrics, rerank
from reid_fast.evaluation.rerank import reranked_distances

RULES = ("market", "sysu", "llcm", "regdb")


def generated_case():
    """300 queries against 500 images of 80 people under six cameras. Some queries have no possible match."""
    rng = np.random.RandomState(0)  # its numbers are the same in every version of NumPy
    query_ids, gallery_ids = rng.randint(85, size=300), rng.randint(80, size=500)
    query_cameras, gallery_cameras = rng.choice([3, 6], 300), rng.randint(1, 7, 500)
    distances = rng.normal(size=(300, 500)) - 1.5 * (query_ids[:, None] == gallery_ids)
    distances -= 0.8 * rng.normal(size=(300, 80))[:, gallery_ids]  # a look-alike's images come in a run
    return distances, query_ids, gallery_ids, query_cameras, gallery_cameras


# Ranks 1, 5, 10 and 20, mAP and mINP of `generated_case`, from torchreid's eval_market1501 (commit f8cd150, which has
# no mINP) and from eval_sysu, eval_llcm and eval_regdb in the LLCM repository (DEEN/eval_metrics.py, commit 886e27c).
PUBLIC_RESULTS = {
    "market": [0.1601423, 0.4056939, 0.5088968, 0.6690391, 0.1371990],
    "sysu": [0.1708185, 0.4555160, 0.6227758, 0.7686833, 0.1458221, 0.0501723],
    "llcm": [0.1601423, 0.4234875, 0.5765125, 0.7366548, 0.1371990, 0.0485038],
    "regdb": [0.1779359, 0.4412811, 0.5516014, 0.7010676, 0.1432011, 0.0486021],
}


@pytest.mark.parametrize("rule", RULES)
def test_equal_to_the_public_evaluators(rule):
    m, expected = rank_metrics(*generated_case(), rule=rule), PUBLIC_RESULTS[rule]
    assert [*m.cmc[[0, 4, 9, 19]], m.mean_ap, m.mean_inp][: len(expected)] == pytest.approx(expected, abs=1e-6)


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


@pytest.mark.parametrize("rule", RULES)
def test_blocks_of_rows_give_the_same(rule, monkeypatch):
    rng = np.random.default_rng(0)
    arguments = rng.random((50, 70)), *(rng.integers(1, 9, size) for size in (50, 70, 50, 70))
    whole = rank_metrics(*arguments, rule=rule)
    monkeypatch.setattr(metrics, "_DISTANCES_AT_ONCE", 200)
    parts = rank_metrics(*arguments, rule=rule)
    assert (parts.mean_ap, parts.mean_inp, *parts.cmc) == pytest.approx((whole.mean_ap, whole.mean_inp, *whole.cmc))


def reranked_by_definition(vectors, k1, k2, blend):
    distance = 2 - 2 * vectors @ vectors.T
    distance /= distance.max(axis=1, keepdims=True)
    order = distance.argsort(axis=1)

    def reciprocal(i, k):
        return {j for j in order[i, : k + 1] if i in order[j, : k + 1]}

    encoding = np.zeros_like(distance)
    for i in range(len(vectors)):
        core = reciprocal(i, k1)
        joining = [near for j in core if len((near := reciprocal(j, round(k1 / 2))) & core) > 2 / 3 * len(near)]
        members = list(core.union(*joining))
        encoding[i, members] = np.exp(-distance[i, members]) / np.exp(-distance[i, members]).sum()
    encoding = encoding[order[:, :k2]].mean(axis=1)
    jaccard = 1 - np.minimum(encoding[:, None], encoding).sum(axis=2) / np.maximum(encoding[:, None], encoding).sum(
        axis=2
    )
    return (1 - blend) * jaccard + blend * distance


@pytest.mark.parametrize("count", [4, 90])
def test_reranking_equals_its_definition(count, monkeypatch):
    monkeypatch.setattr(rerank, "_VALUES_PER_BLOCK", 500)
    rng = np.random.default_rng(0)
    vectors = rng.normal(size=(9, 16))[rng.integers(9, size=count)] + 0.7 * rng.normal(size=(count, 16))
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    query, gallery = np.split(rng.permutation(count), [count // 3])
    got = np.vstack(list(reranked_distances(vectors, query, gallery)))
    np.testing.assert_allclose(got, reranked_by_definition(vectors, 20, 6, 0.3)[query][:, gallery], atol=1e-6)
