"""Local training on any engine: minibatches, groups of models, and the optimizer's state."""

import math
from collections.abc import Iterator

import numpy as np
import torch

from fedgap.client.models import arguments, optimizer_kernels
from fedgap.client.models.base import OptimizerConfig
from fedgap.client.models.torch.batches import fetch_batch
from fedgap.client.models.torch.device import CPU
from fedgap.client.models.torch.engines.base import Minibatch, TrainingEngine
from fedgap.client.models.torch.inspection.dry_run import ModuleProfile
from fedgap.client.sources.data import PackedDatasets
from fedgap.protocol.arrays import Doubles, Floats, Indices, Keys
from fedgap.protocol.keys import fold_in

_MOMENTS = slice(optimizer_kernels.MOMENTUM, optimizer_kernels.SECOND_MOMENT + 1)
_AUGMENTATION_LABEL = 2**32  # of its keys; those of dropout count from 0


class TrainingLoop:
    """`Model.train` on `trainer`. With `splits_batches`, a large batch goes through it in parts."""

    def __init__(
        self,
        trainer: TrainingEngine,
        profile: ModuleProfile,
        weight_bound: float = math.inf,
        device: torch.device = CPU,
        splits_batches: bool = False,
    ) -> None:
        self.trainer, self._profile, self._size = trainer, profile, profile.state.layout.size
        self._weight_bound, self._device = weight_bound, device
        self._max_rows = trainer.max_training_rows if splits_batches else 2**62
        self._states = np.empty(0, np.float32)

    def train(
        self,
        parameters: Floats,
        data: PackedDatasets,
        sets: Indices,
        keys: Keys,
        config: OptimizerConfig,
        corrections: Floats | None = None,
        moments: Floats | None = None,
        step_offsets: Indices | None = None,
    ) -> Floats:
        """See `Model.train`."""
        size = self._size
        kernel_config = optimizer_kernels.create_kernel_config(
            config, corrections, moments, self._weight_bound
        )
        kernel_config = kernel_config._replace(pad_last_batch=self._profile.mixes_in_training)
        _, corrections, moments, _, keys, step_offsets = arguments.prepare_training_arguments(
            size, parameters, corrections, moments, data, sets, keys, step_offsets
        )
        trained, set_sizes = np.empty(parameters.shape, np.float32), data.sizes[sets]
        for group in self._iterate_groups(kernel_config, set_sizes, step_offsets):
            states, row_count = self._allocate_states(len(group)), int(set_sizes[group[0]])
            rows, step_counts = states[..., :size], np.zeros(len(group))
            for row, model in zip(rows, group.tolist(), strict=True):
                row[optimizer_kernels.PARAMETERS] = parameters[model]
                if kernel_config.has_corrections:
                    row[optimizer_kernels.CORRECTION] = corrections[model]
            if kernel_config.resumes_moments:
                rows[:, _MOMENTS] = moments[group, :-1].reshape(len(group), 2, size)
                step_counts[:] = moments[group, -1]
            self._train_group(
                kernel_config,
                states,
                step_counts,
                data,
                sets[group],
                keys[group],
                step_offsets[group],
            )
            trained[group] = rows[:, optimizer_kernels.PARAMETERS]
            if kernel_config.resumes_moments:
                moments[group, :-1] = rows[:, _MOMENTS].reshape(len(group), -1)
                moments[group, -1] += optimizer_kernels.count_steps(kernel_config, row_count)
        return trained

    def _iterate_groups(
        self,
        config: optimizer_kernels.KernelOptimizerConfig,
        set_sizes: Indices,
        step_offsets: Indices,
    ) -> Iterator[Indices]:
        """Yield the models that train together. Their minibatches have one size at every step."""
        batch_counts = np.maximum(-(-set_sizes // config.batch_size), 1)
        positions = np.stack([set_sizes, step_offsets % batch_counts], axis=1)
        for position in np.unique(positions, axis=0):
            models = np.flatnonzero((positions == position).all(axis=1))
            group_size = self.trainer.get_group_size(min(int(position[0]), config.batch_size))
            yield from np.array_split(models, -(-len(models) // group_size))

    def _allocate_states(self, model_count: int) -> Floats:
        """Return the optimizer's memory. It is reused, since fresh memory costs more than a step."""
        if len(self._states) < model_count:
            self._states = optimizer_kernels.allocate_states(model_count, self._size)
        return self._states[:model_count]

    def _train_group(
        self,
        config: optimizer_kernels.KernelOptimizerConfig,
        states: Floats,
        step_counts: Doubles,
        data: PackedDatasets,
        sets: Indices,
        keys: Keys,
        step_offsets: Indices,
    ) -> None:
        """Train models whose `sets` have one size."""
        first_rows = data.offsets[sets]
        row_count = int(data.offsets[sets[0] + 1] - first_rows[0])
        orders = np.empty((len(keys), row_count), np.int64)

        def iterate_parts(step_index: int) -> Iterator[Minibatch]:
            begin, end = optimizer_kernels.select_minibatches(
                config, step_offsets, step_index, keys, orders
            )
            for start in range(begin, end, self._max_rows):
                rows = first_rows[:, None] + orders[:, start : min(start + self._max_rows, end)]
                step_keys = fold_in(keys, step_offsets + step_index, start - begin)
                features, targets = fetch_batch(
                    data, rows, fold_in(step_keys, _AUGMENTATION_LABEL), self._device
                )
                yield Minibatch(features, targets, step_keys, 1 / (end - begin))

        with self.trainer.start_training(config, states, step_counts) as take_step:
            for step_index in range(optimizer_kernels.count_steps(config, row_count)):
                take_step(step_index, iterate_parts(step_index))
