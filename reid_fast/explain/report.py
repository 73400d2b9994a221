"""Choosing the test images to draw, and writing the pictures."""

import math
from pathlib import Path

from matplotlib import rc_context

from reid_fast.core.files import staged
from reid_fast.data.dataset import Dataset, Sample
from reid_fast.evaluation.protocols import embed_samples, require_matchable, samples_of, score
from reid_fast.explain import figures
from reid_fast.explain.maps import grad_cam, pixel_cosines
from reid_fast.models.trained import Reference

PICTURES = ("heatmaps.png", "embeddings.png", "alignment.png", "cmc.png")
_PEOPLE_IN_HEAT_MAPS, _PEOPLE_PLOTTED, _IMAGES_PER_PERSON = 4, 10, 40


def write_pictures(model: Reference, dataset: Dataset, folder: Path, overwrite: bool = False) -> list[Path]:
    """Write the `PICTURES`, and return their paths. The people drawn are the first by name, not the best matched.

    Args:
        model: The PyTorch network.
        dataset: Its first protocol supplies the images.
        folder: Where the pictures go.
        overwrite: Whether existing pictures may be replaced.
    """
    require_matchable(dataset.protocols)
    samples = samples_of(dataset.protocols)
    vectors = embed_samples(model, samples)
    row_of = {sample: row for row, sample in enumerate(samples)}

    trial = dataset.protocols[0].trials[0]
    pairs: list[tuple[Sample, Sample]] = []
    for identity, query in sorted({sample.identity: sample for sample in trial.query}.items()):
        match = next((s for s in trial.gallery if s.identity == identity and s != query), None)
        if match:
            pairs.append((query, match))
        if len(pairs) == _PEOPLE_PLOTTED:
            break
    both_ways = [ordered for pair in pairs[:_PEOPLE_IN_HEAT_MAPS] for ordered in (pair, pair[::-1])]
    heat = [grad_cam(model, sample, vectors[row_of[partner]]) for sample, partner in both_ways]
    plotted = []
    for query, _ in pairs:
        own = [sample for sample in samples if sample.identity == query.identity]
        plotted += own[:: math.ceil(len(own) / _IMAGES_PER_PERSON)]

    with rc_context({"text.parse_math": False}):  # a $ in an identity's name is no formula
        drawn = (
            figures.heat_maps([sample for sample, _ in both_ways], heat, model.size),
            figures.embedding_plot(plotted, vectors[[row_of[sample] for sample in plotted]]),
            figures.pixel_alignment(pairs[0], [pixel_cosines(model, p) for p in pairs], model.size),
            figures.cmc_curves(score(dataset.protocols, vectors)),
        )
        for name, figure in zip(PICTURES, drawn, strict=True):
            with staged(folder / name, overwrite) as draft:
                figure.savefig(draft, dpi=110)
    return [folder / name for name in PICTURES]
