"""numba's disk cache with a checksum on each file, so that a corrupt file is a cache miss.

numba itself unpickles whatever it finds, and runs the machine code in it.
"""

import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import xxhash
from numba.core.caching import FunctionCache, IndexDataCacheFile

_CHECKSUM_BYTES = 8


class CheckedCache(FunctionCache):  # type: ignore[misc]
    """The cache of one function. Raises `RuntimeError` if numba finds no writable directory."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        self._cache_file = _CheckedFiles(
            self.cache_path, self._impl.filename_base, self._impl.locator.get_source_stamp()
        )


class _CheckedFiles(IndexDataCacheFile):  # type: ignore[misc]
    """The index and data files. Each ends with its checksum, which `pickle` ignores."""

    def _load_index(self) -> Any:
        return super()._load_index() if _is_intact(self._index_path) else {}

    def _load_data(self, name: str) -> Any:
        return super()._load_data(name) if _is_intact(self._data_path(name)) else None

    @contextmanager
    def _open_for_write(self, path: str) -> Iterator[io.BytesIO]:
        yield (buffer := io.BytesIO())
        with super()._open_for_write(path) as file:
            file.write(buffer.getvalue() + xxhash.xxh3_64_digest(buffer.getvalue()))


def _is_intact(path: str) -> bool:
    try:
        content = Path(path).read_bytes()
    except OSError:
        return False
    return xxhash.xxh3_64_digest(content[:-_CHECKSUM_BYTES]) == content[-_CHECKSUM_BYTES:]
