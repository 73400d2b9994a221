"""Turn the starter's run into the bundle that the package carries.

    python -m scripts.starter.package RUN SETS CVPR2012 OUT

SETS is what scripts.starter.data wrote. To save space, the weights are stored in fp16 and the kernels are left out.
"""

import shutil
import tempfile
from pathlib import Path

import msgspec
import typer
from msgspec.structs import replace
from safetensors.numpy import load_file, save_file
from scipy.ndimage import gaussian_filter

import reid_fast
from reid_fast.core.files import sha256, write_metadata
from reid_fast.data.dataset import Sample
from reid_fast.data.fingerprints import fingerprints_of, save_fingerprints
from reid_fast.data.layouts import read_dataset
from reid_fast.evaluation.calibration import calibrate
from reid_fast.evaluation.protocols import samples_of
from reid_fast.export.build import Options, build_bundle
from reid_fast.formats.bundle import CALIBRATION, KERNELS, MANIFEST, REPORT, WEIGHTS, Bundle, File
from reid_fast.formats.calibration import DEFAULT_RATE
from scripts.starter.ward import is_held_out, ward_files

FIRST_FILTERS = "backbone.conv1.weight"


def main(run: Path, sets: Path, ward: Path, out: Path):
    with tempfile.TemporaryDirectory() as folder:
        halved = Path(shutil.copytree(run, Path(folder) / "run"))
        weights = load_file(run / WEIGHTS)
        # Cameras differ most in their finest detail, so the first filters are smoothed.
        weights[FIRST_FILTERS] = gaussian_filter(weights[FIRST_FILTERS], (0, 0, 0.8, 0.8), mode="constant", radius=2)
        kept_exact = {name for name, values in weights.items() if values.size < 1000}  # statistics and biases
        save_file({k: v if k in kept_exact else v.astype("float16") for k, v in weights.items()}, halved / WEIGHTS)
        build_bundle(halved, out, Options("int8", "cpu", sets / "train"))
    manifest = Bundle.open(out).manifest

    engine = reid_fast.load(out, "cpu")
    calibration, on_real_thermal = (
        calibrate(engine, samples_of(read_dataset(sets / name, 1).protocols), DEFAULT_RATE)
        for name in ("calibration", "thermal-seen")
    )
    calibration = replace(
        calibration,
        # It has seen nobody in both modalities, so a match across them would be chance. Without a pair, none counts.
        pairs=[pair for pair in calibration.pairs if pair.query == pair.enrolled],
        # Which thermal pictures are familiar has to be judged by real ones, from many scenes.
        subspaces=calibration.subspaces | on_real_thermal.subspaces,
    )
    (out / CALIBRATION).write_bytes(msgspec.json.encode(calibration))

    # A user may have WARD's own files, but not the pictures that were made of them.
    trained_on = [Sample(path, str(who), "visible", 0) for who, path in ward_files(ward) if not is_held_out(who)]
    save_fingerprints(fingerprints_of(trained_on), out)

    shutil.rmtree(out / KERNELS, ignore_errors=True)
    shutil.copy(Path(__file__).with_name("NOTICE"), out)
    paths = sorted(path for path in out.iterdir() if path.name not in (MANIFEST, REPORT))
    files = {path.name: File(path.stat().st_size, sha256(path)) for path in paths}
    write_metadata(out / MANIFEST, replace(manifest, files=files))


if __name__ == "__main__":
    typer.run(main)
