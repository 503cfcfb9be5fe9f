"""Tracking of an app's model: detects constant tensors, and reverses the artifacts of averaging.

Averaging converts integers to floats, and changes a constant's last digits. A constant is a tensor
that neither the replies to a training round nor the strategy changed.
"""

from typing import Any, NamedTuple

import numpy as np
from flwr.app import RecordDict

from fedgap.protocol.arrays import Array
from fedgap.protocol.tensor_payloads import envelopes
from fedgap.protocol.tensor_payloads.envelopes import RecordLayout
from fedgap.protocol.tensor_payloads.tensors import check_divergence, has_equal_values, is_finite

_AVERAGING_TOLERANCE = 1e-5  # relative error that many rounds of float32 averaging can accumulate


class ModelSnapshot(NamedTuple):
    """The arrays of an app's message at the time that the app sent it."""

    tensors: dict[str, Array]
    layout: RecordLayout
    constants: frozenset[str] | None  # None until a client has trained


class ModelTracker:
    """Infers the app's integer and constant tensors from its messages and their replies."""

    def __init__(self) -> None:
        self._integer_dtypes: dict[tuple[str, tuple[int, ...]], np.dtype[Any]] = {}
        self._finite_names: set[str] = set()
        self._constants: dict[str, Array] = {}
        self._last_changed_rounds: dict[
            str, int
        ] = {}  # the last round in which a reply changed each tensor
        self._has_trained = False
        self._last_snapshot: tuple[object, list[bytes], ModelSnapshot] | None = None

    def get_snapshot(self, content: RecordDict, cache_key: object) -> ModelSnapshot:
        """Return the model in `content`. Messages with the same arrays and `cache_key` share one."""
        records = content.array_records
        data = [array.data for record in records.values() for array in record.values()]
        key = (
            cache_key,
            [(name, *record) for name, record in records.items()],
            list(map(id, data)),
        )
        if self._last_snapshot is None or self._last_snapshot[0] != key:
            tensors = {
                name: self._restore_tensor(name, tensor)
                for name, tensor in envelopes.get_tensors(content).items()
            }
            constants = frozenset(self._constants) if self._has_trained else None
            model = ModelSnapshot(tensors, envelopes.build_layout(content, tensors), constants)
            self._last_snapshot = (
                key,
                data,
                model,
            )  # holding `data` keeps its ids from being used again
        return self._last_snapshot[2]

    def record_reply(
        self,
        sent: ModelSnapshot,
        reply: dict[str, Array],
        round_number: int,
        is_training_reply: bool,
    ) -> None:
        """Update the integer and constant tensors from a `reply` to `sent`."""
        for name, tensor in reply.items():
            if tensor.dtype.kind == "f":
                self._integer_dtypes.pop((name, tensor.shape), None)
        self._has_trained |= is_training_reply
        for name, sent_tensor in sent.tensors.items() if is_training_reply else ():
            reply_tensor = reply.get(name, sent_tensor)
            if not _is_close(reply_tensor, sent_tensor, 0):
                self._last_changed_rounds[name] = round_number
                self._constants.pop(name, None)
            elif (
                self._last_changed_rounds.get(name, 0) < round_number
                and sent_tensor.dtype.kind == "f"
            ):
                self._constants.setdefault(name, sent_tensor)

    def is_constant(self, name: str) -> bool:
        """Return whether the replies so far show the tensor `name` to be constant."""
        return name in self._constants

    def _restore_tensor(self, name: str, tensor: Array) -> Array:
        if name in self._finite_names:
            check_divergence("server", name, tensor)
        (self._finite_names.add if is_finite(tensor) else self._finite_names.discard)(name)
        if tensor.dtype.kind in "biu":
            self._integer_dtypes[name, tensor.shape] = tensor.dtype
        elif (dtype := self._integer_dtypes.get((name, tensor.shape))) is not None:
            return np.asarray(np.rint(tensor)).astype(dtype)
        elif (constant := self._constants.get(name)) is not None:
            if _is_close(tensor, constant, _AVERAGING_TOLERANCE):
                return constant.astype(tensor.dtype, copy=False)
            del self._constants[name]
        return tensor


def _is_close(tensor: Array, other: Array, tolerance: float) -> bool:
    are_floats = tensor.dtype.kind == other.dtype.kind == "f"
    return are_floats and tensor.shape == other.shape and has_equal_values(tensor, other, tolerance)
