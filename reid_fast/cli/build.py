"""`reid-fast build`, which is also `python export/build_engine.py`."""

import re
import shlex
from enum import Enum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from reid_fast.cli.options import BackendChoice, BackendOption, ModalityName, Overwrite, model_folder
from reid_fast.core.errors import ReidError

if TYPE_CHECKING:
    from reid_fast.formats.imported import Normalisation


class ChannelOrder(str, Enum):
    rgb = "rgb"
    bgr = "bgr"


def default_bundle(model: Path, precision: str) -> Path:
    return Path("bundles") / f"{model.stem if model.is_file() else model.resolve().name}-{precision}"


def build(
    model: Annotated[
        Path | None, Argument(callback=model_folder, help="A run, a bundle or an ONNX file. Default: the newest run.")
    ] = None,
    fp16: Annotated[bool, Option("--fp16", help="Compute in fp16 on a GPU.")] = False,
    int8: Annotated[bool, Option("--int8", help="Quantise, calibrated on training images.")] = False,
    backend: BackendOption = BackendChoice.auto,
    out: Annotated[Path | None, Option(help="The bundle's folder. Default: bundles/<run>-<precision>.")] = None,
    data: Annotated[Path | None, Option(help="Images to calibrate and check on. Default: the run's own.")] = None,
    max_batch: Annotated[int | None, Option(min=1, max=1024, help="Larger batches are split. Default: 64.")] = None,
    memory: Annotated[int | None, Option(min=1, help="MB that one batch may need. Default: 2048.")] = None,
    deepstream: Annotated[bool, Option("--deepstream", help="Add the files for DeepStream's tracker.")] = False,
    overwrite: Overwrite = False,
    preset: Annotated[
        str | None, Option(help="ONNX file: take pixels as torchreid, fast-reid or intel models do.")
    ] = None,
    channels: Annotated[
        ChannelOrder | None, Option(case_sensitive=False, help="ONNX file: its channel order, with no --preset.")
    ] = None,
    scale: Annotated[float | None, Option(help="ONNX file: white is 1 or 255, before --mean and --std.")] = None,
    mean: Annotated[str | None, Option(metavar="A,B,C", help="ONNX file: what to subtract. Default: 0.")] = None,
    std: Annotated[str | None, Option(metavar="A,B,C", help="ONNX file: what to divide by. Default: 1.")] = None,
    size: Annotated[str | None, Option(metavar="HxW", help="ONNX file: its input's size, if that is open.")] = None,
    output: Annotated[str | None, Option(help="ONNX file: the embedding, of several outputs.")] = None,
    modality: Annotated[
        list[ModalityName] | None,
        Option(case_sensitive=False, help="ONNX file: what it is for; twice for both. Default: visible."),
    ] = None,
) -> None:
    """Build a bundle from a run or an ONNX file, or finish a bundle on this device. All check parity."""
    from reid_fast.formats.bundle import Bundle, Precision, is_bundle
    from reid_fast.formats.run import newest_run
    from reid_fast.runtime.backends import choose
    from reid_fast.runtime.load import backends_for, build_engine
    from reid_fast.runtime.parity import stored_probes

    if fp16 and int8:
        raise ReidError("--fp16 and --int8 are alternatives. Give one: an int8 bundle has its other layers in fp16.")
    precision: Precision = "fp16" if fp16 else "int8" if int8 else "fp32"
    model = model or newest_run(finished=True)
    bundle = Bundle.open(model) if is_bundle(model) else None
    is_imported = bundle.manifest.is_imported if bundle else model.is_file()
    chosen = choose(backend.value, backends_for(backend.value, is_imported)).name
    normalisation = _normalisation(preset, channels, scale, mean, std)
    if model.is_dir() and (normalisation or size or output or modality):
        raise ReidError(f"{model} knows its own input. Leave out the options that describe an ONNX file.")
    if bundle and out is None:
        out = model
        if precision not in ("fp32", bundle.manifest.precision) or data or max_batch or memory or deepstream:
            raise ReidError(f"{model} is a bundle, and these options make a different one. Name it with --out.")
        precision, checks = bundle.manifest.precision, build_engine(bundle, chosen, stored_probes(bundle)).parity
    else:
        from reid_fast.export.build import Options, build_bundle
        from reid_fast.export.imported import ImportOptions

        out = out or default_bundle(model, precision)
        max_batch, memory = max_batch or Options.max_batch, memory or Options.memory
        imported = ImportOptions(normalisation, _size(size), output, tuple(name.value for name in modality or ()))
        options = Options(precision, chosen, data, max_batch, memory, deepstream, overwrite, imported)
        checks = build_bundle(model, out, options)

    for check in checks:
        print(f"Parity passed: {check}")
    print(f"Bundle: {out} ({precision}, checked on the {chosen} back end)")
    if precision != "fp32" and chosen == "cpu":
        print(f"To finish it for a GPU, copy it there and run: reid-fast check {shlex.quote(str(out))}")


def _normalisation(
    preset: str | None, channels: ChannelOrder | None, scale: float | None, mean: str | None, std: str | None
) -> "Normalisation | None":
    from reid_fast.formats.imported import PRESETS, Normalisation

    if (channels, scale, mean, std) == (None,) * 4:
        if preset is not None and preset.lower() not in PRESETS:
            raise ReidError(f"There is no preset {preset!r}. Choose from {', '.join(PRESETS)}.")
        return PRESETS[preset.lower()] if preset else None
    if preset or channels is None or scale is None:
        raise ReidError("Give either --preset, or both --channels and --scale with any --mean and --std.")
    try:
        means, stds = ([float(number) for number in text.split(",")] for text in (mean or "0", std or "1"))
    except ValueError as error:
        raise ReidError("--mean and --std take numbers with commas between them, such as 0.5,0.5,0.5.") from error
    return Normalisation.of(channels.value, scale, means, stds)


def _size(text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    if sides := re.fullmatch("([0-9]{1,9})[x,]([0-9]{1,9})", text.lower()):
        return int(sides[1]), int(sides[2])
    raise ReidError(f"--size is {text!r}. Give the height and then the width, as in 256x128.")
