"""What the wheel holds, and which build of torch is installed. No test here asks any index."""

import os
import re
import shutil
import subprocess
import sys
import tomllib
import venv
import zipfile
from importlib.util import find_spec
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parent.parent
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
PACKAGE_DIRECTORIES = PROJECT["tool"]["setuptools"]["package-dir"]
PINS = dict(re.findall(r"^(\S+)==(\S+)", (ROOT / "constraints.txt").read_text(), re.MULTILINE))


def list_source_files():
    """Return the installed path of each file in the source directories."""
    return {
        "/".join([*package.split("."), *path.relative_to(ROOT / directory).parts])
        for package, directory in PACKAGE_DIRECTORIES.items()
        for path in (ROOT / directory).rglob("[!.]*")
        if path.is_file() and "__pycache__" not in path.parts
    }


def test_the_wheel_holds_every_source_file_and_no_other(tmp_path):
    for directory in PACKAGE_DIRECTORIES.values():
        shutil.copytree(ROOT / directory, tmp_path / directory)
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path)
    command = [sys.executable, "-m", "build", "--wheel", "--no-isolation"]
    subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
    with zipfile.ZipFile(*tmp_path.glob("dist/*.whl")) as wheel:
        assert {
            name for name in wheel.namelist() if ".dist-info/" not in name
        } == list_source_files()


def test_every_dependency_has_a_lower_bound_and_a_pin_in_its_range():
    for requirement in map(Requirement, PROJECT["project"]["dependencies"]):
        assert any(specifier.operator == ">=" for specifier in requirement.specifier), requirement
        assert PINS[requirement.name] in requirement.specifier, requirement


def write_wheel(directory, name, version):
    directory.mkdir(exist_ok=True)
    with zipfile.ZipFile(directory / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
        record = f"{name}-{version}.dist-info"
        wheel.writestr(
            f"{record}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}"
        )
        wheel.writestr(f"{record}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")
        wheel.writestr(f"{record}/RECORD", "")


@pytest.fixture
def install_torch(tmp_path):
    """install_torch(*options): the script's output and the builds installed, with pip on a directory."""
    if sys.platform != "linux":
        pytest.skip("only Linux has a choice of builds")
    venv.create(tmp_path / "venv")
    (packages,) = tmp_path.glob("venv/lib/*/site-packages")
    (packages / "pip").symlink_to(Path(find_spec("pip").origin).parent)
    environment = {
        "PIP_CONFIG_FILE": os.devnull,
        "PIP_NO_INDEX": "1",
        "PIP_FIND_LINKS": str(tmp_path / "mirror"),
        "PIP_DISABLE_PIP_VERSION_CHECK": "1",
    }

    def install_torch(*options):
        command = [tmp_path / "venv/bin/python", ROOT / "deploy/install_torch.py", *options]
        output = subprocess.check_output(command, env=environment, text=True)
        return output, [path.stem.removeprefix("torch-") for path in packages.glob("torch-*")]

    write_wheel(tmp_path / "mirror", "torch", PINS["torch"])
    return install_torch


def test_the_cpu_build_is_installed_unless_a_gpu_is_requested(install_torch, tmp_path):
    cuda, cpu = PINS["torch"], f"{PINS['torch']}+cpu"
    write_wheel(tmp_path / "mirror", "torch", cpu)
    assert install_torch() == ("", [cpu])
    assert install_torch("--gpu") == ("", [cuda])
    assert install_torch() == ("", [cuda])


def test_a_mirror_without_the_cpu_build_is_never_bypassed(install_torch):
    output, installed = install_torch()
    assert output.startswith("The package sources that pip is set to use have no CPU build")
    assert not installed
