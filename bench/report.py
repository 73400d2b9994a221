"""Write the latest results into docs/benchmarks.md, and draw docs/accuracy-latency.png.

    python -m bench.report

A table goes between `<!-- its title -->` and `<!-- end -->`. One that has no results stays as it is.
"""

import re
from itertools import groupby
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import FormatStrFormatter, LogLocator

from bench import tables
from reid_fast.core.files import staged

DOCS = Path(__file__).parent.parent / "docs"
FRONTIER = "Accuracy against latency"
MARKERS = {"fp32": "o", "fp16": "s", "int8": "^"}


def plot(table):
    data_sets = sorted({row["Data"] for row in table["rows"]})
    figure = Figure((5 * len(data_sets), 4), layout="constrained")
    for axes, data in zip(figure.subplots(1, len(data_sets), sharex=True, squeeze=False)[0], data_sets, strict=True):
        for model, rows in groupby((row for row in table["rows"] if row["Data"] == data), lambda row: row["Model"]):
            points = {row["Precision"]: (row["ms"]["ms"], row["mAP"]) for row in rows}
            (line,) = axes.plot(*zip(*sorted(points.values()), strict=True), linewidth=1.2, label=model)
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
        if not (table := results.get(match[1])):
            return match[0]
        return f"<!-- {match[1]} -->\n{tables.markdown(table['rows'])}\n\n<sub>{table['machine']}</sub>\n<!-- end -->"

    text = re.sub(r"<!-- (?!end)([^\n]+?) -->\n.*?<!-- end -->", filled, page.read_text(), flags=re.S)
    with staged(page) as draft:
        draft.write_text(text)
    if FRONTIER in results:
        plot(results[FRONTIER])


if __name__ == "__main__":
    main()
