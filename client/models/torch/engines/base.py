"""The interfaces of the engines that run a module: reference, stacked and compiled."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

from torch import Tensor

from fedgap.client.models.optimizer_kernels import KernelOptimizerConfig
from fedgap.protocol.arrays import Doubles, Floats, Indices, Keys

# Both count the activations that one pass through PyTorch holds on a CPU.
MAX_VMAP_ELEMENTS = 2**22  # limits the models or datasets in one pass; more is no faster
MAX_MICROBATCH_ELEMENTS = 2**23  # larger batches are split, if that preserves the result
GPU_CAPACITY_FACTOR = 32  # multiplies these limits on a GPU


class Minibatch(NamedTuple):
    """A minibatch of each model, or a part of one."""

    features: Tensor  # [model, row, ...]
    targets: Tensor  # [model, row, ...]
    keys: Keys  # [model] RNG keys
    weight: float  # of each row's loss

    @property
    def group_sizes(self) -> list[int]:
        """Each model's row count."""
        return [self.features.shape[1]] * len(self.features)


Step = Callable[[int, Iterable[Minibatch]], None]  # takes a step's number, from 0, and its parts
Forward = Callable[[Indices, Tensor], Tensor]  # outputs, from each row's model and features


class TrainingEngine(Protocol):
    """An engine that trains."""

    @property
    def max_training_rows(self) -> int:
        """The maximum number of rows per pass, if the batch may be split."""

    def get_group_size(self, row_count: int) -> int:
        """Return how many models should take a step together, on `row_count` rows each."""

    def start_training(
        self, config: KernelOptimizerConfig, states: Floats, step_counts: Doubles
    ) -> AbstractContextManager[Step]:
        """Return a function that steps the optimizer's `states`, which hold the result on exit.

        `step_counts` [model] is the number of steps that the moments in `states` hold.
        """


class EvaluationEngine(Protocol):
    """An engine that evaluates. A module may need another one for that than for training."""

    @property
    def max_scoring_rows(self) -> int:
        """The maximum number of rows per pass, if rows are independent."""

    def create_forward(self, parameters: Floats) -> Forward:
        """Return the forward pass of these models. The rows come sorted by their model."""
