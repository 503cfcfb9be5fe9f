"""The server's record of the model copies that an app's clients hold.

Sampled clients all hold different copies, so the copies are stored in an unnamed temporary file.
Memory use does not grow with the client count, and no file remains however the server exits.
"""

import itertools
import tempfile
import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np

from fedgap.protocol.arrays import Array
from fedgap.protocol.tensor_payloads.tensors import TensorHeader, Tensors, has_equal_values


@dataclass(eq=False)
class ClientModelCopy(Mapping[str, Array]):
    """Tensors by name, read from the file on access."""

    _file: IO[bytes]
    _locations: dict[str, tuple[TensorHeader, int]]  # by name: (spec, file offset)
    copy_id: int  # from 1; a node reports the copy that it holds by this ID
    layout: str  # as JSON, so that comparisons are order-sensitive
    inexact: set[str]  # names of the tensors that differ from the server's

    def __getitem__(self, name: str) -> Array:
        spec, offset = self._locations[name]
        self._file.seek(offset)
        return np.frombuffer(self._file.read(spec.nbytes), spec.dtype).reshape(spec.shape)

    def __iter__(self) -> Iterator[str]:
        return iter(self._locations)

    def __len__(self) -> int:
        return len(self._locations)


class ModelCopyStore:
    """A temporary file of model copies. A copy's space is reused once it is garbage-collected."""

    def __init__(self, directory: Path) -> None:
        self._file = tempfile.TemporaryFile(dir=directory)  # noqa: SIM115 (it lasts as long as self)
        weakref.finalize(self, self._file.close)
        self._free_offsets: dict[int, list[int]] = defaultdict(list)  # offsets, by size
        self._file_size, self._copy_ids = 0, itertools.count(1)

    def store_copy(
        self, specs: Sequence[TensorHeader], tensors: Iterable[Array], model: Tensors, layout: str
    ) -> ClientModelCopy:
        """Store `tensors`, a client's decoded copy of `model`, one tensor at a time."""
        size, locations, inexact = sum(spec.nbytes for spec in specs), {}, set()
        start = offset = (
            self._free_offsets[size].pop() if self._free_offsets[size] else self._file_size
        )
        self._file_size = max(self._file_size, start + size)
        for spec, tensor in zip(specs, tensors, strict=True):
            self._file.seek(offset)
            self._file.write(tensor.reshape(-1).view(np.uint8).data)
            locations[spec.name], offset = (spec, offset), offset + spec.nbytes
            if not has_equal_values(tensor, model[spec.name]):
                inexact.add(spec.name)
        model_copy = ClientModelCopy(self._file, locations, next(self._copy_ids), layout, inexact)
        weakref.finalize(model_copy, self._free_offsets[size].append, start)
        return model_copy
