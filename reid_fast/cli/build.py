"""`reid-fast build`, which is also `python export/build_engine.py`."""

import shlex
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from reid_fast.cli.options import Backend, BackendName, Overwrite
from reid_fast.core.errors import ReidError


def default_bundle(model: Path, precision: str) -> Path:
    return Path("bundles") / f"{model.resolve().name}-{precision}"


def build(
    model: Annotated[Path | None, Argument(help="A run or a bundle. Default: the newest run.")] = None,
    fp16: Annotated[bool, Option("--fp16", help="Compute in fp16 on a GPU.")] = False,
    int8: Annotated[bool, Option("--int8", help="Quantise, calibrated on training images.")] = False,
    backend: Backend = BackendName.auto,
    out: Annotated[Path | None, Option(help="The bundle's folder. Default: bundles/<run>-<precision>.")] = None,
    data: Annotated[Path | None, Option(help="Images to calibrate and check on. Default: the run's own.")] = None,
    max_batch: Annotated[int | None, Option(min=1, max=1024, help="Larger batches are split. Default: 64.")] = None,
    memory: Annotated[int | None, Option(min=1, help="MB that one batch may need. Default: 2048.")] = None,
    deepstream: Annotated[bool, Option("--deepstream", help="Add the files for DeepStream's tracker.")] = False,
    overwrite: Overwrite = False,
) -> None:
    """Build a bundle from a run, or finish a bundle on this device. Both check parity."""
    from reid_fast.formats.bundle import Bundle, Precision, is_bundle
    from reid_fast.formats.run import newest_run
    from reid_fast.runtime.backends import choose
    from reid_fast.runtime.load import build_engine
    from reid_fast.runtime.parity import stored_probes

    if fp16 and int8:
        raise ReidError("--fp16 and --int8 are alternatives. Give one: an int8 bundle has its other layers in fp16.")
    precision: Precision = "fp16" if fp16 else "int8" if int8 else "fp32"
    model, chosen = model or newest_run(finished=True), choose(backend.value).name
    if is_bundle(model) and out is None:
        bundle, out = Bundle.open(model), model
        if precision not in ("fp32", bundle.manifest.precision) or data or max_batch or memory or deepstream:
            raise ReidError(f"{model} is a bundle, and these options make a different one. Name it with --out.")
        precision, checks = bundle.manifest.precision, build_engine(bundle, chosen, stored_probes(bundle)).parity
    else:
        from reid_fast.export.build import Options, build_bundle

        out = out or default_bundle(model, precision)
        max_batch, memory = max_batch or Options.max_batch, memory or Options.memory
        options = Options(precision, chosen, data, max_batch, memory, deepstream, overwrite)
        checks = build_bundle(model, out, options)

    for check in checks:
        print(f"Parity passed: {check}")
    print(f"Bundle: {out} ({precision}, checked on the {chosen} back end)")
    if precision != "fp32" and chosen == "cpu":
        print(f"To finish it for a GPU, copy it there and run: reid-fast check {shlex.quote(str(out))}")
