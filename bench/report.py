"""Write the latest results into docs/benchmarks.md, and draw docs/accuracy-latency.png.

    python -m bench.report

A table goes between `<!-- its title -->` and `<!-- end -->`. One that has no results stays as it is. Results that the
page has no table for are only printed by pytest; the page quotes some of them in its text.
"""

import re
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import FormatStrFormatter, LogLocator

from bench import tables
from reid_fast.core.files import staged

DOCS = Path(__file__).parent.parent / "docs"
ACCURACY_AGAINST_LATENCY = "Accuracy against latency"
MARKERS = {"fp32": "o", "fp16": "s", "int8": "^"}


def plot(table):
    """A panel for each data set, with a line for each model through its three precisions."""
    data_sets = sorted({row["Data"] for row in table["rows"]})
    figure = Figure((5 * len(data_sets), 4), layout="constrained")
    (panels,) = figure.subplots(1, len(data_sets), sharex=True, squeeze=False)
    for axes, data in zip(panels, data_sets, strict=True):
        for row in (row for row in table["rows"] if row["Data"] == data):
            points = {name: (row[f"ms, {name}"]["ms"], row[f"mAP, {name}"]) for name in MARKERS}
            (line,) = axes.plot(*zip(*sorted(points.values()), strict=True), linewidth=1.2, label=row["Model"])
            for precision, point in points.items():
                axes.plot(*point, MARKERS[precision], color=line.get_color(), fillstyle="none", markersize=8)
        axes.add_artist(axes.legend(loc="upper right"))
        axes.set(title=data, xlabel="ms per crop at batch 1", ylabel="mAP on the test identities", xscale="log")
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.xaxis.set_major_formatter(FormatStrFormatter("%g"))
        axes.margins(0.15, 0.2)
        axes.grid(alpha=0.3)
    keys = [axes.plot([], [], marker, color="0.3", fillstyle="none")[0] for marker in MARKERS.values()]
    axes.legend(keys, MARKERS, loc="lower left")
    figure.supxlabel(table["machine"], fontsize=8, color="0.4")
    with staged(DOCS / "accuracy-latency.png") as draft:
        figure.savefig(draft, dpi=100)


def main():
    results, page = tables.load(), DOCS / "benchmarks.md"

    def filled(match):
        title = match[1]
        if title not in results:
            return match[0]
        rows, machine = results[title]["rows"], results[title]["machine"]
        return f"<!-- {title} -->\n{tables.markdown(rows)}\n\n<sub>{machine}</sub>\n<!-- end -->"

    text = re.sub(r"<!-- (?!end)([^\n]+?) -->\n.*?<!-- end -->", filled, page.read_text(), flags=re.S)
    with staged(page) as draft:
        draft.write_text(text)
    if ACCURACY_AGAINST_LATENCY in results:
        plot(results[ACCURACY_AGAINST_LATENCY])


if __name__ == "__main__":
    main()
