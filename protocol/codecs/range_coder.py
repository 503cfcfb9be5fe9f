"""A range coder for fixed-length messages.

Symbols whose probabilities multiply to at least 2^-n fit in n bits, with no termination overhead,
so a caller can tell whether they fit before encoding. The state is (value, span, position): the
interval's lower end (in the decoder, the message's offset from it) and its size, in units of the
62nd bit after `position`.
"""

import numpy as np

from fedgap.protocol.arrays import Keys
from fedgap.protocol.codecs.bit_stream import read_bits
from fedgap.protocol.jit.compiler import compile_kernel

CoderState = tuple[int, int, int]
WINDOW, SHIFT = 62, 22
RETAINED_BITS = WINDOW - SHIFT
MAX_PRECISION = 20
ROUNDING_LOSS = 2.0 ** (
    MAX_PRECISION - RETAINED_BITS + 1
)  # upper bound on the bits wasted per symbol


@compile_kernel()
def _add_with_carry(words: Keys, end: int, value: int) -> None:
    """Add `value` to the message, read as an integer whose last bit is at position `end` - 1."""
    word, offset = end >> 6, np.uint64(end & 63)
    addend = np.uint64(value) << np.uint64(1) << (np.uint64(63) - offset)
    carry = np.uint64(value) >> offset
    while word >= 0 and addend | carry:
        words[word] += addend
        addend, carry = carry + np.uint64(words[word] < addend), np.uint64(0)
        word -= 1


@compile_kernel(inline="always")
def encode_symbol(
    words: Keys, state: CoderState, first_slot: int, slot_count: int, precision: int
) -> CoderState:
    """Append the symbol with `slot_count` of the 2^precision slots, starting at `first_slot`."""
    low, span, position = state
    slot_size = span >> precision
    low, span = low + slot_size * first_slot, slot_size * slot_count
    if span < 1 << RETAINED_BITS:
        _add_with_carry(words, position + SHIFT, low >> RETAINED_BITS)
        return (low & ((1 << RETAINED_BITS) - 1)) << SHIFT, span << SHIFT, position + SHIFT
    return low, span, position


@compile_kernel()
def finish_message(words: Keys, state: CoderState, stop: int) -> None:
    """Terminate the message at bit `stop`, on the interval's first point that fits in those bits."""
    low, _, position = state
    dropped_bits = max(WINDOW - (stop - position), 0)
    _add_with_carry(
        words, position + WINDOW - dropped_bits, (low + (1 << dropped_bits) - 1) >> dropped_bits
    )


@compile_kernel(inline="always")
def get_next_slot(state: CoderState, precision: int) -> int:
    """Return the slot, in [0, 2^precision), that identifies the next symbol."""
    slot = np.uint64(state[0]) // np.uint64(state[1] >> precision)
    return np.int64(min(slot, np.uint64((1 << precision) - 1)))  # type: ignore[return-value]


@compile_kernel(inline="always")
def consume_symbol(
    words: Keys, state: CoderState, first_slot: int, slot_count: int, precision: int, stop: int
) -> CoderState:
    """Advance the decoder past the symbol with these slots. Bits from `stop` on read as zeros."""
    value, span, position = state
    slot_size = span >> precision
    value, span = value - slot_size * first_slot, slot_size * slot_count
    if span < 1 << RETAINED_BITS:
        next_bits = read_bits(words, min(position + WINDOW, stop), SHIFT)
        return value << SHIFT | next_bits, span << SHIFT, position + SHIFT
    return value, span, position
