"""The decorator for all of fedgap's numba kernels, which are cached on disk and release the GIL.

numba invalidates a cached function only when that function's file changes, although it inlines
functions and constants from other files. The cache directory's name therefore includes a checksum
of all those files.

Importing numba takes 0.3 s, so modules that only describe or validate a study import their kernels
inside the functions that call them.
"""

import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, cast

import numba
import xxhash
from numba.core import dispatcher
from numba.misc.appdirs import user_cache_dir

from fedgap.protocol import keys
from fedgap.protocol.jit import source
from fedgap.protocol.jit.kernel_cache import CheckedCache


def compile_kernel[Function: Callable[..., Any]](
    cache: bool = True, **options: Any
) -> Callable[[Function], Function]:
    """Return a decorator that applies `numba.njit` and preserves the function's static type.

    Args:
        cache: Whether to cache the machine code on disk.
        **options: Options of `numba.njit`, which override fedgap's defaults.
    """
    settings = {"nogil": True, "error_model": "numpy"} | options

    def compile_function(function: Function) -> Function:
        package = ".".join(function.__module__.split(".")[:2])  # such as fedgap.client
        if (
            cache
            and function.__module__ in source.find_kernel_modules(package)
            and _get_cache_directory(package)
        ):
            # numba raises RuntimeError if the directory is not writable, e.g. another user's.
            with _use_cache_directory(_get_cache_directory(package)), suppress(RuntimeError):
                return cast(Function, numba.njit(cache=True, **settings)(function))
        return cast(Function, numba.njit(**settings)(function))

    return compile_function


@cache
def _get_cache_directory(package: str) -> str:
    """Create and return the kernel cache directory of `package`, or "" if none is writable.

    It searches numba's usual locations, and deletes this installation's caches of earlier source.
    """
    module_directory = Path(__file__).parent
    prefix = f"{package}-{xxhash.xxh3_64_hexdigest(os.fsencode(module_directory))}"
    for root in filter(
        None, (numba.config.CACHE_DIR, module_directory / "__pycache__", user_cache_dir("numba"))
    ):
        directory = Path(
            root, f"{prefix}-{source.compute_modules_checksum(source.find_kernel_modules(package))}"
        )
        with suppress(OSError):
            directory.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=directory).close()
            for stale_directory in set(directory.parent.glob(f"{prefix}-*")) - {directory}:
                shutil.rmtree(stale_directory, ignore_errors=True)
            return str(directory)
    return ""


@contextmanager
def _use_cache_directory(directory: str) -> Iterator[None]:
    """Cache the kernels defined in this context in `directory`. Users' functions are unaffected."""
    config = numba.config
    previous_settings = config.CACHE_DIR, config.CACHE_LOCATOR_CLASSES, dispatcher.FunctionCache
    config.CACHE_DIR, config.CACHE_LOCATOR_CLASSES = directory, "UserProvidedCacheLocator"
    dispatcher.FunctionCache = CheckedCache
    try:
        yield
    finally:
        config.CACHE_DIR, config.CACHE_LOCATOR_CLASSES, dispatcher.FunctionCache = previous_settings


mix_bits = compile_kernel()(keys.mix_bits)
