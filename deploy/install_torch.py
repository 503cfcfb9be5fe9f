"""Installs the build of torch that a machine needs, ahead of fedgap's other dependencies.

    python deploy/install_torch.py [--gpu]

On Linux, pip's usual torch is the CUDA build, which brings about 3 GB of packages that a CPU job
never uses. This script needs only pip, and installs into the Python that runs it.
"""

import argparse
import re
import subprocess
import sys
from importlib import metadata
from pathlib import Path

CONSTRAINTS = Path(__file__).parent.parent / "constraints.txt"
# The settings with which a user tells pip where packages come from.
_SOURCES = re.compile(r"\.(index-url|extra-index-url|no-index|find-links)=")


def install_torch(version: str, gpu: bool) -> None:
    """Keep a suitable torch. If no CPU build is available, leave torch to pip."""
    present = next(
        (distribution.version for distribution in metadata.distributions(name="torch")), ""
    )
    release, _, build = present.partition("+")
    if sys.platform != "linux" or (release == version and not (gpu and build == "cpu")):
        return
    if gpu:  # with two equals signs, pip would take a CPU build of that version too
        sys.exit(_run_module("pip", "install", "--quiet", f"torch==={version}").returncode)
    cpu_build = "install", "--quiet", "--no-deps", f"torch=={version}+cpu"
    if _run_module("pip", *cpu_build, capture=True).returncode == 0:
        return
    if _SOURCES.search(_run_module("pip", "config", "list", capture=True).stdout):
        reason = "The package sources that pip is set to use have no CPU build of torch"
    else:
        print("Fetching the CPU build of torch from PyTorch's own package index.", flush=True)
        _run_module("pip", "install", "--quiet", "uv")
        options = "--python", sys.executable, "--torch-backend", "cpu"
        if _run_module("uv", "pip", *cpu_build, *options).returncode == 0:
            return
        reason = "The CPU build of torch could not be fetched"
    print(f"{reason}, so pip takes the CUDA build. It is larger, and runs on a CPU too.")


def _run_module(*arguments: str, capture: bool = False) -> subprocess.CompletedProcess[str]:
    return subprocess.run([sys.executable, "-m", *arguments], capture_output=capture, text=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Installs the CPU build of torch.")
    parser.add_argument("--gpu", action="store_true", help="install the CUDA build instead")
    (pinned,) = re.findall(r"^torch==(\S+)", CONSTRAINTS.read_text(), re.MULTILINE)
    install_torch(pinned, parser.parse_args().gpu)
