"""A run's metrics, as JSON Lines and as TensorBoard events."""

import json
import time
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter

from reid_fast.core.files import staged
from reid_fast.formats.recipe import flatten
from reid_fast.formats.run import EVENTS, METRICS


def rewind_log(folder: Path, step: int) -> None:
    """Drop what was logged after the checkpoint at `step`, a half-written line included."""
    log = folder / METRICS
    lines = log.read_text().splitlines(keepends=True) if log.exists() and step else []
    kept = [line for line in lines if line.endswith("\n") and json.loads(line)["step"] <= step]
    with staged(log) as draft:
        draft.write_text("".join(kept))
    with staged(folder / EVENTS) as draft:
        _append_events(draft, [Event(file_version="brain.Event:2"), *(_event(json.loads(line)) for line in kept)])


def append_to_log(folder: Path, line: dict[str, Any]) -> None:
    """Add a `line` of metrics, with its "step", to both logs in the run's `folder`."""
    with (folder / METRICS).open("a") as file:
        file.write(json.dumps(line) + "\n")
    _append_events(folder / EVENTS, [_event(line)])


def _event(line: dict[str, Any]) -> Any:
    event = Event(step=line["step"], wall_time=time.time())
    for name, value in flatten(line):
        if isinstance(value, float):
            event.summary.value.add(tag=name.replace(".", "/") if "." in name else f"train/{name}", simple_value=value)
    return event


def _append_events(path: Path, events: list[Any]) -> None:
    """Written synchronously: TensorBoard's own writer uses a thread, in which a full disk would go unnoticed."""
    with path.open("ab") as file:
        for event in events:
            RecordWriter(file).write(event.SerializeToString())
