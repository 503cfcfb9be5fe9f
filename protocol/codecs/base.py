"""The codec interface, and the wrapper that enforces every codec's budget and array shapes."""

from numbers import Real
from typing import Protocol

import numpy as np
from numpy.typing import ArrayLike

from fedgap.protocol.arrays import Bytes, Floats, Keys
from fedgap.protocol.errors import BudgetError, DamageError, InputError


class CodecOptionError(InputError):
    """A codec factory rejected an argument. `codec` adds the study section to the message."""


class CodecScheme(Protocol):
    """The object that a codec factory returns. Output row i depends only on input row i.

    Optional attributes:
        length: Bits used per message. Defaults to the budget. If the budget is too small, this is
            the minimum required.
        unbiased: Whether the expected decoded vector equals the input. Defaults to False.
        variance: Approximate upper bound on an unbiased scheme's relative squared error. Defaults
            to 0, which means unknown.
    """

    def encode(self, vectors: Floats, seeds: Keys) -> Bytes:
        """Encode finite [message, coordinate] as [message, byte], most significant bit first."""

    def decode(self, payloads: Bytes, seeds: Keys) -> Floats:
        """Decode [message, byte] to [message, coordinate]."""


def count_bytes(bits: int) -> int:
    """Return the number of bytes needed to store `bits` bits."""
    return -(-bits // 8)


def validate_positive(key: str, value: object) -> float:
    """Return `value` as a float, or raise CodecOptionError for `key` if it is outside [1e-38, 1e38]."""
    if isinstance(value, bool) or not isinstance(value, Real) or not 1e-38 <= float(value) <= 1e38:
        raise CodecOptionError(f"`{key}` should be a number from 1e-38 to 1e38, not {value!r}.")
    return float(value)


def check_budget(payloads: Bytes, bits: int, error_prefix: str) -> None:
    """Check that payloads fit a budget.

    Args:
        payloads: [..., byte] messages.
        bits: Budget per message.
        error_prefix: Start of the error message, which identifies the sender or the codec.

    Raises:
        BudgetError: A payload has too many bytes, or sets a bit beyond the first `bits`.
    """
    byte_count = payloads.shape[-1]
    if byte_count > count_bytes(bits):
        raise BudgetError(
            f"{error_prefix}: a message of {byte_count} bytes is over the budget of {bits} bits."
        )
    if 8 * byte_count > bits and (payloads[..., -1] & (0xFF >> bits % 8)).any():
        raise BudgetError(f"{error_prefix}: a message sets a bit past the budget of {bits} bits.")


class Codec:
    """A `CodecScheme` whose inputs and outputs are validated. Build one with `fedgap.codec`.

    Attributes:
        name: Registry key or "module:callable".
        dimension: Number of coordinates per vector.
        bits: Budget per message.
        length: Bits used per message, at most `bits`.
        unbiased: Whether the scheme claims to be unbiased.
        variance: Approximate relative squared error if unbiased; 0 if biased or unknown.
    """

    def __init__(
        self, scheme: CodecScheme, name: str, dimension: int, bits: int, section: str
    ) -> None:
        self.name, self.dimension, self.bits = name, dimension, bits
        self.length = int(getattr(scheme, "length", bits))
        self.unbiased = bool(getattr(scheme, "unbiased", False))
        self.variance = float(getattr(scheme, "variance", 0)) * self.unbiased
        self._scheme, self._error_prefix = scheme, f"{section} {name!r}"
        if not all(callable(getattr(scheme, method, None)) for method in ("encode", "decode")):
            raise InputError(
                f"{self._error_prefix}: should return an object with `encode` and `decode`."
            )

    def __repr__(self) -> str:
        return f"codec({self.name!r}, {self.dimension}, {self.bits}, unbiased={self.unbiased})"

    def encode(self, vectors: ArrayLike, seeds: ArrayLike, bits: int | None = None) -> Bytes:
        """Encode a batch of vectors.

        Args:
            vectors: float32 [message, coordinate].
            seeds: uint64 [message], shared with the receiver.
            bits: Length to which messages are padded with zeros. Defaults to the budget; a value
                below `length` is raised to `length`.

        Returns:
            uint8 [message, ceil(bits / 8)].

        Raises:
            InputError: An array has the wrong shape, or a vector contains NaN or infinity.
            BudgetError: A message exceeds the budget or `length`.
        """
        byte_count = count_bytes(max(self.bits if bits is None else bits, self.length))
        with np.errstate(over="ignore"):
            vectors = np.ascontiguousarray(vectors, np.float32)
        if vectors.ndim != 2 or vectors.shape[1] != self.dimension:
            raise InputError(
                f"{self._error_prefix}: vectors should have shape (B, {self.dimension}), "
                f"not {vectors.shape}."
            )
        if not np.isfinite(vectors).all():
            row = np.isfinite(vectors).all(axis=1).argmin()
            raise InputError(f"{self._error_prefix}: vector {row} holds NaN or infinity.")
        seeds = self._validate_seeds(seeds, len(vectors))
        if not len(vectors):
            return np.zeros((0, byte_count), np.uint8)
        try:
            payloads = self._validate_payloads(self._scheme.encode(vectors, seeds))
        except InputError as error:
            raise type(error)(f"{self._error_prefix}: {error}") from None
        if len(payloads) != len(vectors):
            raise InputError(
                f"{self._error_prefix}: {len(vectors)} vectors gave {len(payloads)} messages."
            )
        check_budget(payloads, self.bits, self._error_prefix)
        if (used_bytes := count_bytes(self.length)) < payloads.shape[1] and payloads[
            :, used_bytes:
        ].any():
            raise BudgetError(
                f"{self._error_prefix}: a message is over its length of {self.length} bits."
            )
        check_budget(payloads[:, :used_bytes], self.length, self._error_prefix)
        if (padding := byte_count - payloads.shape[1]) > 0:
            return np.pad(payloads, ((0, 0), (0, padding)))
        return np.ascontiguousarray(payloads[:, :byte_count])

    def decode(self, payloads: Bytes, seeds: ArrayLike) -> Floats:
        """Decode a batch of messages: the inverse of `encode`, up to the quantization error.

        Args:
            payloads: uint8 [message, byte].
            seeds: uint64 [message], as passed to `encode`.

        Returns:
            Finite float32 [message, coordinate].

        Raises:
            InputError: An array has the wrong shape or dtype.
            BudgetError: A message exceeds the budget.
            DamageError: A message is truncated, or decodes to NaN or infinity.
        """
        payloads = self._validate_payloads(payloads)
        check_budget(payloads, self.bits, self._error_prefix)
        if payloads.shape[1] < (used_bytes := count_bytes(self.length)):
            raise DamageError(
                f"{self._error_prefix}: a message has {payloads.shape[1]} of its {used_bytes} bytes."
            )
        seeds = self._validate_seeds(seeds, len(payloads))
        if not len(payloads):
            return np.zeros((0, self.dimension), np.float32)
        vectors = np.asarray(self._scheme.decode(payloads[:, :used_bytes], seeds), np.float32)
        if vectors.shape != (expected := (len(payloads), self.dimension)):
            raise InputError(
                f"{self._error_prefix}: decode gave shape {vectors.shape}, not {expected}."
            )
        if not np.isfinite(vectors).all():
            row = np.isfinite(vectors).all(axis=1).argmin()
            raise DamageError(f"{self._error_prefix}: message {row} decodes to NaN or infinity.")
        return vectors

    def _validate_payloads(self, payloads: Bytes) -> Bytes:
        if not isinstance(payloads, np.ndarray) or payloads.dtype != np.uint8 or payloads.ndim != 2:
            raise InputError("payloads should be a 2-dimensional uint8 array, [message, byte].")
        return payloads

    def _validate_seeds(self, seeds: ArrayLike, count: int) -> Keys:
        """Return a new uint64 copy of `seeds`, so that kernels compile for one array type only."""
        keys = np.array(seeds, np.uint64)
        if keys.shape != (count,):
            raise InputError(
                f"{self._error_prefix}: seeds should have shape ({count},), not {keys.shape}."
            )
        return keys
