"""`reid-fast build`, which is also `python export/build_engine.py`."""

import shlex
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from reid_fast.cli.options import Backend, BackendName
from reid_fast.errors import ReidError


def default_bundle(model: Path, precision: str) -> Path:
    return Path("bundles") / f"{model.resolve().name}-{precision}"


def build(
    model: Annotated[Path | None, Argument(help="A run or a bundle. Default: the newest run.")] = None,
    fp16: Annotated[bool, Option("--fp16", help="Compute in fp16 on a GPU.")] = False,
    backend: Backend = BackendName.auto,
    out: Annotated[Path | None, Option(help="The bundle's folder. Default: bundles/<run>-<precision>.")] = None,
    data: Annotated[Path | None, Option(help="Images for the checks. Default: the run's own.")] = None,
    max_batch: Annotated[int | None, Option(min=1, max=1024, help="Larger batches are split. Default: 64.")] = None,
) -> None:
    """Build a bundle from a run, or finish a bundle on this device. Both check parity."""
    from reid_fast.runtime.backends import build_engine, choose, stored_probes
    from reid_fast.runtime.bundle import Bundle, Precision, is_bundle
    from reid_fast.training.run import newest_run

    model, chosen = model or newest_run(finished=True), choose(backend.value)
    if is_bundle(model) and out is None:
        bundle, out = Bundle.open(model), model
        precision: Precision = bundle.manifest.precision
        if (fp16 and precision != "fp16") or data or max_batch not in (None, bundle.manifest.max_batch):
            raise ReidError(f"{model} is a bundle, and these options make a different one. Name it with --out.")
        checks = build_engine(bundle, chosen, stored_probes(bundle))
    else:
        from reid_fast.export.build import DEFAULT_MAX_BATCH, build_bundle

        precision = "fp16" if fp16 else "fp32"
        out = out or default_bundle(model, precision)
        checks = build_bundle(model, out, precision, chosen, data, max_batch or DEFAULT_MAX_BATCH)

    for check in checks:
        print(f"Parity passed: {check}")
    print(f"Bundle: {out} ({precision}, checked on the {chosen} back end)")
    if precision == "fp16" and chosen == "cpu":
        print(f"To finish it for a GPU, copy it there and run: reid-fast build {shlex.quote(str(out))}")
