"""`reid-fast check`."""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from reid_fast.cli.options import BackendChoice, BackendOption, Json, ModalityName, model_folder
from reid_fast.core.errors import ReidError


def check(
    bundle: Annotated[Path, Argument(callback=model_folder, help="A bundle, or starter.")],
    backend: BackendOption = BackendChoice.auto,
    modality: Annotated[ModalityName | None, Option(case_sensitive=False, help="Check this one only.")] = None,
    batch: Annotated[
        list[int] | None, Option(min=1, max=1024, help="A batch size to time. Default: 1, 8 and the largest.")
    ] = None,
    seconds: Annotated[float, Option(min=0, max=600, help="How long to time each batch size.")] = 3.0,
    as_json: Json = False,
) -> None:
    """On the target device: verify a bundle, build its engine if need be, check parity and measure latency."""
    import msgspec

    from reid_fast.formats.bundle import Bundle
    from reid_fast.runtime.check import check_bundle, versions

    found = versions()
    if not as_json:
        print("Versions: " + ", ".join(f"{name} {version}" for name, version in found.items()), flush=True)
    try:
        opened = Bundle.open(bundle, modality.value if modality else None)
        batches = batch or sorted({1, min(8, opened.manifest.max_batch), opened.manifest.max_batch})
        result = check_bundle(opened, backend.value, batches, seconds)
    except ReidError as error:
        if as_json:
            print(json.dumps({"passed": False, "error": str(error), "versions": found}, indent=2))
        raise
    if as_json:
        print(json.dumps({"passed": True, "versions": found, **msgspec.to_builtins(result)}, indent=2))
        return
    print(f"Back end: {result.backend}, {result.precision}", *result.notes, sep="\n")
    print(*(f"Parity passed: {parity}" for parity in result.parity), sep="\n")
    print(f"{'modality':<10}{'batch':>6}{'p50 ms':>10}{'p99 ms':>10}{'calls':>7}")
    for row in result.latency:
        print(f"{row.modality:<10}{row.batch:>6}{row.p50_ms:>10.2f}{row.p99_ms:>10.2f}{row.calls:>7}")
