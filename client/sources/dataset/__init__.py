"""The source `dataset`: a user's map-style torch Dataset, or a pair of arrays."""

from functools import partial
from typing import Any, Literal

import numpy as np
from pydantic import ConfigDict

from fedgap.client.sources.base import SourceConfig
from fedgap.client.sources.data import DataSpec, count_possible_classes
from fedgap.client.sources.dataset import store
from fedgap.client.sources.dataset.loading import LoadedDataset, LoadOptions, load_dataset
from fedgap.client.sources.file.duplicates import format_duplicates_note
from fedgap.client.sources.file.groups import GroupPool
from fedgap.client.sources.partition import (
    PartitionConfig,
    compute_partition_labels,
    partition_test_rows,
)
from fedgap.client.sources.pool import RowPool, build_pool_population
from fedgap.client.sources.source import Source
from fedgap.protocol.arrays import Array
from fedgap.protocol.config import components
from fedgap.protocol.errors import InputError

_TEST_NOTE = (
    "Test risks are on the test set. Its rows are partitioned among the clients in the proportions "
    "of their training labels, and a mean over clients counts each of their rows once."
)


class DatasetSource(LoadOptions, PartitionConfig):
    """Rows keep their shapes and dtypes. Extra keys are passed to `train` and `test`."""

    model_config = ConfigDict(extra="allow")

    balanced: bool = False
    augment: str | None = None
    task: Literal["classification", "regression"] | None = None
    group_copies: bool = True

    def open(self, config: SourceConfig) -> Source:
        """Load the rows, or reuse this machine's shared copy, and partition them among clients."""
        dataset = store.load_shared_dataset(
            self.compute_cache_key(), partial(load_dataset, self, config.study_directory)
        )
        features, train_row_count = dataset.features, dataset.train_row_count
        targets, target_fields = self._resolve_targets(dataset, config.model_kind)
        if config.model_kind == "mean":
            features = features.reshape(len(features), -1).astype(np.float32, copy=False)
        augment = (
            components.resolve_factory(self.augment, {}, "data.augment") if self.augment else None
        )
        pool = RowPool(features, targets, [], augment=augment)
        spec = DataSpec(
            features[0].size,
            **target_fields,
            feature_shape=features.shape[1:],
            is_flat=pool.is_flat,
        )

        groups = dataset.original_rows if self.group_copies and config.samples != "all" else None
        train_targets = targets[:train_row_count] if spec.has_target else None
        partitions = self.partition_rows(
            train_targets,
            spec.class_count,
            train_row_count,
            config.client_count,
            config.seed,
            groups,
        )
        names, member_rows = tuple(partitions), [*partitions.values()]
        pool.member_rows = member_rows
        if self.test:
            if (config.clients or len(names)) < len(names):
                raise InputError(
                    f"clients: with a test set, all {len(names):,} clients take part. To draw some "
                    "in each round, set server.participation."
                )
            labels = compute_partition_labels(
                targets if spec.has_target else None, spec.class_count, len(targets)
            )
            test_partitions = partition_test_rows(
                labels[train_row_count:], [labels[rows] for rows in member_rows], config.seed
            )
            pool.test_rows = [train_row_count + rows for rows in test_partitions]
        if groups is None:
            population = build_pool_population(
                config, names, [*map(len, member_rows)], bool(self.test)
            )
        else:
            pool = GroupPool(pool, groups, names, config)
            population = pool.population

        notes = [format_duplicates_note(groups)] if groups is not None else []
        if dataset.leaked_row_count:
            notes.append(
                f"{dataset.leaked_row_count:,} test rows have the same features as a training row. "
                "Unless that is chance, the test risks are too low."
            )
        population_fields = {
            "inputs": {self.describe_input(): dataset.checksum},
            "test_rows": tuple(map(len, pool.test_rows)) or None,
            "details": {
                "rows": train_row_count,
                "test_rows": len(features) - train_row_count,
                "shape": [*features.shape[1:]],
                "dtype": features.dtype.name,
                "client_rows": [*map(len, member_rows)],
            }
            | (
                {"target": {"name": "label", "classes": dataset.class_names}}
                if dataset.class_names
                else {}
            ),
            "notes": (*notes, *population.notes, *[_TEST_NOTE] * bool(self.test)),
        }
        return Source.from_pool(spec, population.model_copy(update=population_fields), lambda: pool)

    def _resolve_targets(
        self, dataset: LoadedDataset, model_kind: str
    ) -> tuple[Array, dict[str, Any]]:
        """Return the targets and their `DataSpec` fields. As in torch, integers are class indices."""
        targets = dataset.targets
        if targets is None or model_kind == "mean":
            return np.zeros(len(dataset.features), np.float32), {"has_target": False}
        if targets.ndim > 1:
            if self.task == "classification":
                raise InputError(
                    "data.task: classification takes one class a row. For several labels a row, "
                    "leave it out and give model.loss."
                )
            dtype = np.int64 if targets.dtype.kind in "iu" else np.float32
            return targets.astype(dtype, copy=False), {
                "target_count": targets[0].size,
                "target_pad": dataset.target_pad,
                "feature_pad": None if isinstance(self.pad, dict) else self.pad,
            }
        task = self.task or {"linear": "regression", "logistic": "classification"}.get(model_kind)
        values, is_integer = targets.astype(np.float32), targets.dtype.kind != "f"
        if task == "regression" and not dataset.class_names:
            return values, {}
        if not is_integer and not task:
            return values, {
                "possible_class_count": count_possible_classes(values) * bool(values.min() >= 0)
            }
        class_count = int(targets.max()) + 1
        if (
            targets.min() < 0
            or (values % 1).any()
            or (not task and class_count > max(len(values), 1000))
        ):
            raise InputError(
                "data.train: classes are numbered from 0, but the targets run from "
                f"{targets.min():g} to {targets.max():g}. Number them so or, for quantities, set "
                'data.task = "regression".'
            )
        if np.ptp(values) == 0:
            raise InputError(f"data.train: every row is of the class {class_count - 1}.")
        return values, {"class_count": class_count}


def create_dataset_source(**options: Any) -> DatasetSource:
    """Validate the `options` of [data], which may include parameters of the user's functions."""
    return components.validate_config(DatasetSource, options, "data")
