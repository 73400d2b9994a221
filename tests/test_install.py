"""The package as users install it: away from the checkout, from a wheel and from a git URL."""

import ast
import json
import os
import shutil
import subprocess
import sys
from importlib.metadata import packages_distributions
from pathlib import Path

import msgspec
import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.helpers import ROOT, TINY, python

# Prints how many people the built-in detector finds in a picture of one, and whether that took torch.
DETECT = """
import sys, numpy, reid_fast
from reid_fast.onboard.detection.thermal import draw_figure
draw_figure(picture := numpy.full((96, 96), 70, numpy.uint8), 48, 48, 50, 210)
print((reid_fast.Detector(backend="cpu")(picture).scores >= 0.5).sum(), "torch" in sys.modules)
"""


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clone")
    shutil.copytree(ROOT / "reid_fast", folder / "reid_fast")
    shutil.copytree(ROOT / "kernels", folder / "kernels")
    for name in ("CMakeLists.txt", "pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    for command in ("init", "add .", "-c user.name=test -c user.email=test@example.com commit -m test"):
        subprocess.run(["git", *command.split()], cwd=folder, check=True, capture_output=True)
    return folder


@pytest.mark.parametrize("route", ["wheel", pytest.param("git", marks=pytest.mark.full)])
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
    assert succeed("-c", DETECT, PYTHONPATH=str(site)).split() == ["1", "False"]
    assert (site / "reid_fast" / "native" / "kernels" / "plugins.cpp").is_file()
    assert "Apache License" in next(site.glob("reid_fast-*.dist-info/licenses/LICENSE")).read_text()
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

    # Root may write whatever the permissions say, so the folder is compared as well.
    starter = site / "reid_fast" / "pretrained" / "starter"
    subprocess.run(["chmod", "-R", "a-w", starter], check=True)
    before = {path: path.stat().st_mtime_ns for path in (starter, *starter.iterdir())}
    check = "check", "starter", "--batch", 1, "--seconds", 0
    assert "Parity passed" in succeed(site / "bin" / "reid-fast", *check, PYTHONPATH=str(site))
    assert {path: path.stat().st_mtime_ns for path in (starter, *starter.iterdir())} == before
    subprocess.run(["chmod", "-R", "u+w", starter], check=True)


@pytest.mark.skipif("REID_BASE_ENV" not in os.environ, reason="make test provides an environment without torch")
@pytest.mark.parametrize(("network", "precision"), [("hff", "int8"), ("tfcnet", "fp16")])
def test_the_base_install_checks_and_evaluates_without_torch(made, data, tmp_path, network, precision):
    def base(program, *arguments):
        command = [ROOT / os.environ["REID_BASE_ENV"] / "bin" / program, *map(str, arguments)]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)

    bundle = made.bundle(network, precision)
    report = json.loads(base("reid-fast", "check", bundle, "--seconds", 0, "--json").stdout)
    assert (report["passed"], report["backend"], "torch" in report["versions"]) == (True, "cpu", False)
    assert json.loads(base("reid-fast", "evaluate", bundle, "--data", data, "--json").stdout)["queries"] == 15
    assert json.loads(base("reid-fast", "evaluate", "starter", "--data", data, "--json").stdout)["queries"] == 15
    assert base("python", "-c", DETECT).stdout.split() == ["1", "False"]
    assert 'pip install ".[train]"' in base("reid-fast", "train").stderr


def required(*extras, machine="x86_64"):
    """The packages that pip is asked for on Linux, by name."""
    project = msgspec.toml.decode((ROOT / "pyproject.toml").read_bytes())["project"]
    lines = project["dependencies"] + [line for extra in extras for line in project["optional-dependencies"][extra]]
    names = set()
    for requirement in map(Requirement, lines):
        if requirement.name == "reid-fast":
            names |= required(*requirement.extras, machine=machine)
        elif not requirement.marker or requirement.marker.evaluate(
            {"sys_platform": "linux", "platform_machine": machine}
        ):
            names.add(canonicalize_name(requirement.name))
    return names


def test_every_imported_package_is_declared():
    modules = set()
    for path in (ROOT / "reid_fast").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                modules |= {alias.name.partition(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                modules.add(node.module.partition(".")[0])
    declared, providers = required("cuda", "detector", "envi", "openvino", "pycuda", "tensorrt", "video"), {}
    for module, distributions in packages_distributions().items():
        providers[module] = set(map(canonicalize_name, distributions))
    third_party = modules - {"reid_fast", *sys.stdlib_module_names}
    assert [module for module in third_party if not declared & providers.get(module, {module})] == []


def test_tensorrt_comes_from_pip_on_a_desktop_and_never_on_a_jetson():
    assert {"tensorrt", "cuda-bindings"} <= required("tensorrt")
    for extra in ("tensorrt", "jetpack6", "jetpack7"):
        assert "tensorrt" not in required(extra, machine="aarch64")
    assert "tensorrt" not in required("dev")  # it needs a GPU, and the tests do not


@pytest.mark.parametrize(("activated", "expected"), [(None, ".venv"), ("", ".venv"), ("other", "other")])
def test_cmake_compiles_the_kernels_with_the_right_python(tmp_path, activated, expected):
    """Each Python here only fails, so that cmake stops at once and names the one that it ran."""
    shutil.copy(ROOT / "CMakeLists.txt", tmp_path)
    for name in (".venv", "other"):
        (tmp_path / name / "bin").mkdir(parents=True)
        (tmp_path / name / "bin" / "python3").symlink_to(shutil.which("false"))
    variables = {name: value for name, value in os.environ.items() if name != "VIRTUAL_ENV"}
    if activated is not None:
        variables["VIRTUAL_ENV"] = activated and str(tmp_path / activated)
    cmake = shutil.which("cmake", path=os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]))
    result = subprocess.run(
        [cmake, "-S", ".", "-B", "build"], cwd=tmp_path, env=variables, capture_output=True, text=True, check=False
    )
    assert f"{tmp_path / expected}/bin/python3 could not compile" in " ".join(result.stderr.split())
    assert "REID_PYTHON:" not in (tmp_path / "build" / "CMakeCache.txt").read_text()  # the next try looks again
