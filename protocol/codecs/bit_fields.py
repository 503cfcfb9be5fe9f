"""NumPy conversions between integers, fixed-width bit fields, bytes and 64-bit words."""

import numpy as np

from fedgap.protocol.arrays import Array, Bytes, Keys

QSGD_HEADER_BITS = 18  # step and Rice parameter; shared by `qsgd` and `qsgd_kernels`


def to_bits(numbers: Array, width: int) -> Bytes:
    """Convert [...] integers below 2**width to [..., width] bits, most significant first."""
    return np.unpackbits(numbers.astype(">u8")[..., None].view(np.uint8), axis=-1)[..., -width:]


def from_bits(bits: Bytes) -> Keys:
    """Convert [..., width] bits to [...] integers: the inverse of `to_bits`."""
    unused_bits = np.uint64(64 - bits.shape[-1])
    packed = np.zeros((*bits.shape[:-1], 8), np.uint8)
    packed[..., : -(-bits.shape[-1] // 8)] = np.packbits(bits, axis=-1)
    numbers: Keys = packed.view(">u8")[..., 0] >> unused_bits
    return numbers


def to_words(payloads: Bytes) -> Keys:
    """Convert [message, byte] to [message, word] for the kernels, padded with two zero words."""
    padded = np.zeros((len(payloads), 8 * (payloads.shape[1] // 8 + 3)), np.uint8)
    padded[:, : payloads.shape[1]] = payloads
    return padded.view(">u8").astype(np.uint64)


def allocate_words(message_count: int, bits: int) -> Keys:
    """Return [message, word] zeros with capacity for `bits` bits, plus two padding words."""
    return np.zeros((message_count, bits // 64 + 3), np.uint64)


def from_words(words: Keys, bits: int) -> Bytes:
    """Return [message, byte] containing the first `bits` bits of every row of `words`."""
    return words.astype(">u8").view(np.uint8)[:, : -(-bits // 8)]
