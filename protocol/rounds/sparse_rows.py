"""A row-sparse array, whose memory scales with the number of rows that were written."""

import numpy as np

from fedgap.protocol.arrays import Array, Indices


class SparseRows:
    """Up to `row_count` rows. The first write determines their shape and dtype."""

    def __init__(self, row_count: int) -> None:
        self._slots = np.zeros(row_count, np.int32)  # 0 for a row that was never written
        self._rows: Array | None = None
        self._slot_count = 1

    def read_rows(self, indices: Indices, out: Array | None = None) -> Array | None:
        """Copy the stored rows among `indices` to `out`, and return it.

        If `out` is None, missing rows are zeros, and the result is None before the first write.
        """
        if self._rows is None:
            return out
        slots = self._slots[indices]
        if out is None:
            return self._rows[slots]
        out[slots > 0] = self._rows[slots[slots > 0]]
        return out

    def write_rows(self, indices: Indices, rows: Array) -> None:
        """Store `rows` at the distinct `indices`."""
        if self._rows is None:
            self._rows = np.zeros((1, *rows.shape[1:]), rows.dtype)
        new_indices = indices[self._slots[indices] == 0]
        self._slots[new_indices] = self._slot_count + np.arange(len(new_indices))
        self._slot_count += len(new_indices)
        if self._slot_count > len(self._rows):
            self._rows = np.require(self._rows, requirements="O")  # unpickled rows cannot grow
            capacity = min(self._slot_count * 5 // 4, len(self._slots) + 1)
            self._rows.resize((capacity, *rows.shape[1:]), refcheck=False)  # in place, with no copy
        self._rows[self._slots[indices]] = rows
