"""Blocks of federations: the unit of work, logging, resuming and scheduling."""

from dataclasses import dataclass

import numpy as np

from fedgap.protocol.arrays import Indices


def compute_chunk_boundaries(start: int, stop: int, size: int) -> Indices:
    """Return the boundaries of chunks of `size` in start..stop. A remainder of 1 is merged."""
    return np.append(np.arange(start, max(stop - 1, start + 1), size), stop)


@dataclass(frozen=True, order=True)
class Block:
    """Datasets start..stop with all their runs. Federation f is run f % runs of dataset f // runs."""

    start: int
    stop: int
    runs: int

    @property
    def dataset_count(self) -> int:
        """The number of datasets."""
        return self.stop - self.start

    @property
    def federation_count(self) -> int:
        """The number of federations."""
        return self.dataset_count * self.runs

    @property
    def dataset_indices(self) -> Indices:
        """[federation] Its dataset's index in the study."""
        return np.repeat(np.arange(self.start, self.stop), self.runs)

    @property
    def run_indices(self) -> Indices:
        """[federation] Its run on that dataset."""
        return np.tile(np.arange(self.runs), self.dataset_count)

    def get_evaluation_groups(self, size: int) -> tuple[Indices, Indices]:
        """Return [federation] the first dataset and the size of its group of about `size`."""
        boundaries = compute_chunk_boundaries(self.start, self.stop, size)
        sizes = np.diff(boundaries)
        return np.repeat(boundaries[:-1], sizes * self.runs), np.repeat(sizes, sizes * self.runs)


def concatenate_ranges(sizes: Indices) -> Indices:
    """Return the concatenation of range(size) for each of `sizes`."""
    indices: Indices = np.arange(sizes.sum()) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    return indices
