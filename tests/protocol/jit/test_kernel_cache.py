"""The kernel cache is invalidated by all source that is compiled into the kernels, and no other."""

import importlib
import os
import pkgutil
import subprocess
import sys

import numba
import pytest
from numba.extending import is_jitted

from fedgap.protocol.codecs.bit_stream import draw_word
from fedgap.protocol.jit import source
from fedgap.protocol.jit.kernel_cache import CheckedCache

# `draw_word` has `mix_bits` and GOLDEN, both of keys.py, compiled into it.
DRAW_SCRIPT = """
import numpy as np
from fedgap.protocol import keys
from fedgap.protocol.codecs.bit_stream import draw_word
assert draw_word(np.uint64(7), 3) == keys.draw_bits(np.array([7], np.uint64), 4)[0, 3]
print(draw_word(np.uint64(7), 3), len(draw_word.stats.cache_hits))
"""


@pytest.fixture
def run_draw_script(source_copy):
    """Return a function that runs DRAW_SCRIPT, and returns its draw and whether the cache was hit."""

    def run_draw_script(**environment):
        environment = {"PYTHONPATH": str(source_copy.parent), "NUMBA_CACHE_DIR": ""} | environment
        command = [sys.executable, "-P", "-c", DRAW_SCRIPT]
        random_bits, hit_count = subprocess.check_output(
            command, env=os.environ | environment
        ).split()
        return random_bits, int(hit_count) > 0

    return run_draw_script


def replace_in_file(path, old, new):
    text = path.read_text()
    assert old in text
    path.write_text(text.replace(old, new))


def test_cache_is_invalidated_only_by_kernel_dependencies(source_copy, run_draw_script):
    first, is_cached = run_draw_script()
    assert not is_cached
    file_count = len(list(source_copy.rglob("*.nb?")))
    replace_in_file(source_copy / "protocol/config/study.py", "import ", "import  ")
    assert run_draw_script() == (first, True)
    replace_in_file(source_copy / "protocol/keys.py", "0xBF58476D1CE4E5B9", "0xBF58476D1CE4E5BB")
    replace_in_file(source_copy / "protocol/keys.py", "import hashlib\n", "import hashlib\n\n")
    second, is_cached = run_draw_script()
    assert second != first
    assert not is_cached
    assert len(list(source_copy.rglob("*.nb?"))) == file_count > 0


def test_kernels_run_without_a_writable_cache_directory(source_copy, run_draw_script, tmp_path):
    """Not even root can create a directory inside a file."""
    (blocked := source_copy / "protocol/jit/__pycache__").touch()
    unwritable_environment = dict.fromkeys(
        ("NUMBA_CACHE_DIR", "HOME", "XDG_CACHE_HOME"), str(blocked)
    )
    assert not run_draw_script(**unwritable_environment)[1]
    assert not list(tmp_path.rglob("*.nb?"))
    run_draw_script(
        **unwritable_environment | {"XDG_CACHE_HOME": str(tmp_path), "HOME": str(tmp_path)}
    )
    assert list(tmp_path.rglob("*.nbc"))


@pytest.mark.parametrize("package", ["fedgap.client", "fedgap.protocol"])
def test_find_kernel_modules_includes_every_kernel(package):
    modules = pkgutil.walk_packages(importlib.import_module(package).__path__, f"{package}.")
    owners = {
        value.py_func.__module__
        for module in modules
        for value in vars(importlib.import_module(module.name)).values()
        if is_jitted(value)
    }
    assert len(owners) > 3
    assert owners <= source.find_kernel_modules(package)


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
@pytest.mark.parametrize("corruption", ["empty", "truncated", "one bit"])
def test_a_corrupt_cache_file_is_recompiled_and_replaced(tmp_path, monkeypatch, suffix, corruption):
    def call_new_dispatcher():
        dispatcher = numba.njit(increment_value)
        dispatcher._cache = CheckedCache(increment_value)
        return dispatcher(41), len(dispatcher.stats.cache_hits)

    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    assert call_new_dispatcher() == (42, 0)
    (path,) = tmp_path.rglob(f"*.{suffix}")
    content = bytearray(path.read_bytes())
    if corruption == "one bit":
        content[len(content) // 2] ^= 1
    path.write_bytes(content[: {"empty": 0, "truncated": 100}.get(corruption)])
    assert call_new_dispatcher() == (42, 0)
    assert call_new_dispatcher() == (42, 1)


def increment_value(value):
    return value + 1


def test_kernels_use_the_checked_cache():
    assert isinstance(draw_word._cache, CheckedCache)
