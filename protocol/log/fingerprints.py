"""64-bit checksums of many byte strings, fast for a million short ones or one long one.

Each 8-byte word goes through a bijection keyed by its position, so a change within one word is
always detected. This detects accidental corruption, and is not a cryptographic hash.
"""

import numpy as np

from fedgap.protocol.arrays import Bytes, Indices, Keys
from fedgap.protocol.jit.compiler import compile_kernel, mix_bits
from fedgap.protocol.keys import GOLDEN_GAMMA


def compute_fingerprints(strings: Bytes, offsets: Indices) -> Keys:
    """Return [string] the checksum of each strings[offsets[i]:offsets[i + 1]]."""
    strings = strings.view()
    strings.flags.writeable = False  # avoids a second compiled signature for writable arrays
    return _compute_fingerprints(strings, np.array(offsets, np.int64))


@compile_kernel()
def _compute_fingerprints(strings: Bytes, offsets: Indices) -> Keys:
    totals = np.empty(len(offsets) - 1, np.uint64)
    for index in range(len(totals)):
        start, stop = offsets[index], offsets[index + 1]
        tail_start = start + (stop - start) // 8 * 8
        words = strings[start:tail_start].view(np.uint64)
        total, position_key = np.uint64(stop - start), GOLDEN_GAMMA
        for position in range(len(words)):
            total += mix_bits(words[position] + position_key)
            position_key += GOLDEN_GAMMA
        tail = np.uint64(0)
        for position in range(tail_start, stop):
            tail = tail << np.uint64(8) | np.uint64(strings[position])
        totals[index] = total + mix_bits(tail + position_key)
    return totals
