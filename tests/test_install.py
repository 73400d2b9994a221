"""The package as users install it: away from the checkout, from a wheel and from a git URL."""

import json
import os
import shutil
import subprocess

import pytest

from tests.helpers import ROOT, TINY, python


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clone")
    shutil.copytree(ROOT / "reid_fast", folder / "reid_fast")
    shutil.copytree(ROOT / "kernels", folder / "kernels")
    for name in ("CMakeLists.txt", "pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    for command in ("init", "add .", "-c user.name=test -c user.email=test@example.com commit -m test"):
        subprocess.run(["git", *command.split()], cwd=folder, check=True, capture_output=True)
    return folder


@pytest.mark.parametrize("route", ["wheel", "git"])
def test_train_and_build_from_an_installed_copy(clone, data, tmp_path, route):
    def succeed(*arguments, **variables):
        result = python(*arguments, cwd=tmp_path, **variables)
        assert result.returncode == 0, result.stderr
        return result.stdout

    offline = "--no-deps", "--no-build-isolation", "--no-index"
    source = f"git+{clone.as_uri()}"
    if route == "wheel":
        succeed("-m", "pip", "wheel", *offline, clone)
        (source,) = tmp_path.glob("*.whl")
    site = tmp_path / "site"
    succeed("-m", "pip", "install", *offline, "--target", site, source)
    assert succeed("-c", "import reid_fast; print(reid_fast.__file__)", PYTHONPATH=str(site)).startswith(str(site))
    assert (site / "reid_fast" / "native" / "kernels" / "plugins.cpp").is_file()
    succeed(
        site / "bin" / "reid-fast",
        "train",
        "--recipe",
        TINY,
        "--data",
        data,
        "--steps",
        10,
        PYTHONPATH=str(site),
    )
    assert "Parity passed" in succeed(site / "bin" / "reid-fast", "build", PYTHONPATH=str(site))


@pytest.mark.skipif("REID_BASE_ENV" not in os.environ, reason="make test provides an environment without torch")
@pytest.mark.parametrize(("network", "precision"), [("hff", "fp16"), ("tfcnet", "int8")])
def test_the_base_install_checks_and_evaluates_without_torch(made, data, tmp_path, network, precision):
    def base(program, *arguments):
        command = [ROOT / os.environ["REID_BASE_ENV"] / "bin" / program, *map(str, arguments)]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)

    bundle = made.bundle(network, precision)
    report = json.loads(base("reid-fast", "check", bundle, "--seconds", 0, "--json").stdout)
    assert (report["passed"], report["backend"], "torch" in report["versions"]) == (True, "cpu", False)
    assert json.loads(base("reid-fast", "evaluate", bundle, "--data", data, "--json").stdout)["queries"] == 15
    assert 'pip install ".[train]"' in base("reid-fast", "train").stderr
