"""The benchmarks' tables, as JSON and as Markdown."""

import json
import platform
import re
from importlib.metadata import distributions
from pathlib import Path

import torch

from reid_fast.core.files import staged
from reid_fast.runtime.backends.cpu import processor

FILE = Path(__file__).parent / "results" / "latest.json"


def machine():
    """The processor, the GPU and the versions, as shown beneath each table."""
    name = re.search(r"model name\s*: (.*)", processor.description())
    parts = [f"{name[1] if name else platform.machine()}, {torch.get_num_threads()} thread(s)"]
    parts += [torch.cuda.get_device_name()] if torch.cuda.is_available() else []
    packages = {d.name: d.version for name in ("torch", "onnxruntime", "openvino") for d in distributions(name=name)}
    return "; ".join([*parts, ", ".join(f"{name} {version}" for name, version in packages.items())])


def load():
    return json.loads(FILE.read_text()) if FILE.exists() else {}


def save(tables):
    """New rows replace the stored ones that have the same first cell, if those are from the same machine."""
    stored = load()
    for title, rows in tables.items():
        same_machine = title in stored and stored[title]["machine"] == machine()
        replaced = set(map(_first_cell, rows))
        kept = [row for row in stored[title]["rows"] if _first_cell(row) not in replaced] if same_machine else []
        stored[title] = {"machine": machine(), "rows": kept + rows}
    with staged(FILE) as draft:
        draft.write_text(json.dumps(stored, indent=2))


def _first_cell(row):
    return next(iter(row.values()))


def _figure(number):
    return f"{number:,.0f}" if number >= 100 else f"{number:#.3g}"


def _cell(value):
    """A time from `Timer` is shown as its median, with the quartiles in brackets."""
    if isinstance(value, dict):
        return f"{_figure(value['ms'])} ({_figure(value['q1'])}-{_figure(value['q3'])})"
    return f"{value:,}" if type(value) is int else str(value)


def markdown(rows):
    """Each row is a dict of columns. One that lacks a column has an empty cell there."""
    columns = list(dict.fromkeys(column for row in rows for column in row))
    lines = [columns, *([_cell(row.get(column, "")) for column in columns] for row in rows)]
    lines = [f"| {' | '.join(cells)} |" for cells in lines]
    return "\n".join([lines[0], "|---" * len(columns) + "|", *lines[1:]])
