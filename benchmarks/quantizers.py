"""Error and speed of the codecs, beside EDEN (the `srrcomp` package) in one run on one core.

Error is the mean of ‖x - x̂‖² / ‖x‖². Times are CPU times of encoding plus decoding.
"""

import time
from collections.abc import Callable, Iterable
from functools import partial

import numpy as np
import srrcomp
import torch

from benchmarks.measure import print_table
from benchmarks.vectors import sample
from fedgap.protocol.arrays import Floats, Keys
from fedgap.protocol.codecs import codec
from fedgap.protocol.errors import BudgetError

LARGE, COORDINATES, REPEATS = 2**20, 1_000_000, 7
NAMES = ("auto", "fast", "qsgd", "top-k", "sign")
Row = tuple[object, ...]
RoundTrip = Callable[[Floats, Keys], Floats]


def create_round_trip(name: str, dimension: int, bits: int, unbiased: bool = True) -> RoundTrip:
    link = codec(name, dimension, bits, unbiased)
    return lambda vectors, seeds: link.decode(link.encode(vectors, seeds), seeds)


def run_eden_round_trip(coder: srrcomp.Eden, rate: int, vectors: Floats, seeds: Keys) -> Floats:
    messages = [
        coder.compress(torch.from_numpy(vector), rate, int(seed))
        for vector, seed in zip(vectors, seeds, strict=True)
    ]
    return np.stack([coder.decompress(message).numpy() for message in messages])


def count_eden_bits(coder: srrcomp.Eden, rate: int, dimension: int) -> int:
    """What EDEN really sends: its padded codes, and a float32 scale for each slice."""
    slices = coder.compress(torch.ones(dimension), rate, 0)
    return sum(32 * piece["packed_bins"].numel() + 32 for piece in slices)


def measure_error(round_trip: RoundTrip, vectors: Floats, seeds: Keys) -> float:
    exact = vectors.astype(np.float64)
    return float((((round_trip(vectors, seeds) - exact) ** 2).sum(1) / (exact**2).sum(1)).mean())


def compute_error_limit(rate: float) -> float:
    """The least error of an unbiased code of Gaussian vectors: D / (1 - D), D = 2^(-2 rate)."""
    return 1 / (4.0**rate - 1)


def measure_nanoseconds(round_trip: RoundTrip, vectors: Floats, seeds: Keys) -> float:
    """Return the nanoseconds a coordinate, in the fastest of several runs after a warm-up."""
    times = []
    for _ in range(REPEATS + 1):
        start = time.process_time()
        round_trip(vectors, seeds)
        times.append(time.process_time() - start)
    return min(times[1:]) / vectors.size * 1e9


def compare_with_eden(coder: srrcomp.Eden) -> Iterable[Row]:
    for dimension in (2000, LARGE):
        data = sample("Gaussian", max(COORDINATES // dimension, 1), dimension)
        for rate in (2, 3, 4):
            bits = count_eden_bits(coder, rate, dimension)
            error_limit, peer = (
                compute_error_limit(bits / dimension),
                measure_error(partial(run_eden_round_trip, coder, rate), *data),
            )
            fast, auto = (
                measure_error(create_round_trip(name, dimension, bits), *data)
                for name in ("fast", "auto")
            )
            yield (
                f"{dimension:,}",
                f"{bits:,}",
                peer / error_limit,
                fast / error_limit,
                auto / error_limit,
                auto / peer,
            )


def compare_with_limit() -> Iterable[Row]:
    for dimension, rates in ((2000, (0.1, 0.25, 0.5, 0.75, 1, 1.25)), (100, (2, 3, 4))):
        data = sample("Gaussian", COORDINATES // dimension, dimension)
        for rate in rates:
            trips = (
                create_round_trip(name, dimension, round(rate * dimension))
                for name in ("fast", "auto")
            )
            yield (
                f"{dimension:,}",
                rate,
                *(
                    measure_error(round_trip, *data) / compute_error_limit(rate)
                    for round_trip in trips
                ),
            )


def compare_codecs() -> Iterable[Row]:
    for distribution in ("Gaussian", "lognormal", "99% sparse"):
        data = sample(distribution, COORDINATES // 2000, 2000)

        def measure_codec(name: str, bits: int, data: tuple[Floats, Keys] = data) -> float | str:
            try:
                return measure_error(create_round_trip(name, 2000, bits, unbiased=False), *data)
            except BudgetError:
                return "too few bits"

        for rate in (0.1, 0.5, 2, 4):
            yield distribution, rate, *(measure_codec(name, round(rate * 2000)) for name in NAMES)


def measure_speeds(coder: srrcomp.Eden) -> Iterable[Row]:
    for dimension, count in ((LARGE, 1), (2000, 256)):
        vectors, seeds = sample("Gaussian", count, dimension)
        for rate in (2, 4):
            peer = measure_nanoseconds(
                partial(run_eden_round_trip, coder, rate), vectors[:32], seeds[:32]
            )
            fast, auto = (
                measure_nanoseconds(
                    create_round_trip(name, dimension, rate * dimension), vectors, seeds
                )
                for name in ("fast", "auto")
            )
            yield f"{dimension:,}", count, rate, peer, fast, auto, peer / fast, peer / auto


def main() -> None:
    torch.set_num_threads(1)
    coder = srrcomp.Eden()
    print_table(
        "Error ÷ limit on Gaussian vectors, at EDEN's true bit count for 2, 3 and 4 bits",
        ["d", "bits", "EDEN", "`fast`", "`auto`", "`auto` ÷ EDEN"],
        compare_with_eden(coder),
    )
    print_table(
        "Error ÷ limit at low rates and on short vectors",
        ["d", "bits a coordinate", "`fast`", "`auto`"],
        compare_with_limit(),
    )
    print_table(
        "Error at d = 2,000, with the least-squares scale",
        ["vectors", "bits a coordinate", *(f"`{name}`" for name in NAMES)],
        compare_codecs(),
    )
    print_table(
        "Nanoseconds a coordinate",
        ["d", "batch", "bits", "EDEN", "`fast`", "`auto`", "`fast`, × EDEN", "`auto`, × EDEN"],
        measure_speeds(coder),
    )
