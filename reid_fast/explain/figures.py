"""Drawing the four pictures."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from sklearn.manifold import TSNE

from reid_fast.core.types import Pixels, Size, Vectors
from reid_fast.data.dataset import Sample, identities_of, modalities_of
from reid_fast.data.preprocess import preprocess
from reid_fast.evaluation.protocols import Scores

_MARKERS = {"visible": "o", "infrared": "x"}
_MAX_LABEL = 16


def _label(sample: Sample) -> str:
    return f"{sample.identity[:_MAX_LABEL]}\n{sample.modality}"


def _show(axes: Any, sample: Sample, size: Size, heat: Pixels | None = None, low: float = 0, high: float = 1) -> Any:
    """Draw a sample, in grey under `heat` if that is given. `low` and `high` are the ends of the heat's scale."""
    picture = preprocess(sample.path, size, sample.modality)
    extent = (0, size[1], size[0], 0)
    axes.set(xticks=[], yticks=[])
    if heat is None:
        return axes.imshow(picture, extent=extent)
    axes.imshow(picture.mean(axis=2), cmap="gray", vmin=0, vmax=255, extent=extent)
    return axes.imshow(heat, cmap="inferno", alpha=0.6, vmin=low, vmax=high, extent=extent, interpolation="bilinear")


def heat_maps(samples: Sequence[Sample], heat: Sequence[dict[str, Pixels]], size: Size) -> Figure:
    """A column per image and a row per stage."""
    rows = 1 + len(heat[0])
    figure = Figure(
        figsize=(max(1.1 * len(samples), 5), 1.1 * rows * min(size[0] / size[1], 2) + 0.8), layout="constrained"
    )
    grid = figure.subplots(rows, len(samples), squeeze=False)
    for column, sample, maps in zip(grid.T, samples, heat, strict=True):
        _show(column[0], sample, size)
        column[0].set_title(_label(sample), fontsize=9)
        for axes, values in zip(column[1:], maps.values(), strict=True):
            _show(axes, sample, size, values)
    for axes, title in zip(grid[:, 0], ["input", *heat[0]], strict=True):
        axes.set_ylabel(title)
    figure.suptitle("Grad-CAM: brighter regions support the match")
    return figure


def embedding_plot(samples: Sequence[Sample], vectors: Vectors) -> Figure:
    """The samples' vectors in two dimensions, by t-SNE."""
    points = TSNE(
        perplexity=min(30, (len(samples) - 1) / 3), metric="cosine", init="random", random_state=0
    ).fit_transform(vectors)
    figure = Figure(figsize=(8, 6), layout="constrained")
    axes = figure.subplots()
    colors = {name: colormaps["tab10"](index) for index, name in enumerate(identities_of(samples))}
    for modality in modalities_of(samples):
        rows = [row for row, sample in enumerate(samples) if sample.modality == modality]
        axes.scatter(
            points[rows, 0],
            points[rows, 1],
            c=[colors[samples[row].identity] for row in rows],
            marker=_MARKERS[modality],
            s=24,
        )
    handles = [Line2D([], [], color=color, marker="s", ls="") for color in colors.values()]
    handles += [Line2D([], [], color="0.3", marker=_MARKERS[m], ls="") for m in modalities_of(samples)]
    figure.legend(
        handles,
        [*(name[:_MAX_LABEL] for name in colors), *modalities_of(samples)],
        loc="outside right center",
        frameon=False,
    )
    axes.set(xticks=[], yticks=[], title="Test embeddings (t-SNE): colour is identity, shape is modality")
    return figure


def pixel_alignment(pair: Sequence[Sample], cosines: Sequence[Pixels], size: Size) -> Figure:
    """Three pixels of the first pair in detail, and every pixel against every other over all the pairs."""
    height, width = cosines[0].shape[:2]
    figure = Figure(figsize=(11, 5), layout="compressed")
    source, *targets, matrix = figure.subplots(1, 5, width_ratios=[1, 1, 1, 1, 2.2])
    _show(source, pair[0], size)
    source.set_title(_label(pair[0]), fontsize=9)
    for letter, axes, share in zip("ABC", targets, (0.15, 0.5, 0.85), strict=True):
        row, column = int(share * height), width // 2
        place = (column + 0.5) * size[1] / width, (row + 0.5) * size[0] / height
        _show(axes, pair[1], size, cosines[0][row, column], cosines[0].min(), cosines[0].max())
        axes.set_title(f"{pair[1].modality} pixels\nsimilar to {letter}", fontsize=9)
        for where in (source, axes):
            where.annotate(letter, place, ha="center", va="center", bbox={"boxstyle": "circle", "fc": "w", "lw": 0})
    image = matrix.imshow(np.mean(cosines, axis=0).reshape(height * width, -1), cmap="inferno")
    matrix.set(xlabel=f"{pair[1].modality} pixel", ylabel=f"{pair[0].modality} pixel")
    matrix.set_title(f"Mean of {len(cosines)} pairs", fontsize=9)
    figure.colorbar(image, label="cosine", shrink=0.8)
    figure.suptitle("Pixel alignment: PCL rewards a bright diagonal")
    return figure


def cmc_curves(results: Sequence[Scores]) -> Figure:
    """A curve for each protocol, from rank 1 to 20."""
    figure = Figure(figsize=(8, 5 + 0.2 * len(results)), layout="constrained")
    axes = figure.subplots()
    for scores in results:
        ranks = range(1, len(scores.cmc) + 1)
        axes.plot(
            ranks,
            100 * np.array(scores.cmc),
            marker="o",
            ms=4,
            label=f"{scores.protocol} (mAP {100 * scores.mean_ap:.1f})",
        )
    axes.set(xlabel="rank", ylabel="queries matched (%)", xticks=[1, 5, 10, 15, 20], ylim=(0, 102), title="CMC")
    axes.grid(alpha=0.3)
    figure.legend(loc="outside lower center", frameon=False)
    return figure
