"""User-defined sources: objects that sample one client's examples per call."""

from functools import partial
from typing import Any, Protocol

import numpy as np

from fedgap.client.sources.base import SampleRequest, SourceConfig
from fedgap.client.sources.data import DataSpec, PackedDatasets, count_possible_classes
from fedgap.client.sources.source import Source
from fedgap.protocol.arrays import Array
from fedgap.protocol.errors import InputError

_PROBE_SAMPLE_SIZE = 200


class Sampler(Protocol):
    """The interface of a user-defined source. It may also have:

    - `classes`: their number if the targets are class indices, or 0 if they are quantities;
    - `state(generator, client)`, for two-stage sampling: each dataset redraws every client's hidden
      state, and `sample` receives that state instead of the client's index;
    - `traits`: the names of the properties that it claims ([B] Definitions 1 and 2).
    """

    def sample(self, generator: np.random.Generator, client: Any, size: int) -> Any:
        """Draw `size` examples, using only `generator` for randomness.

        Returns:
            Features [size, feature], or (features, targets) with targets [size] or [size, target].
        """


def open_sampler(sampler: Sampler, config: SourceConfig) -> Source:
    """Wrap `sampler` as a source, and infer the schema of its examples from a probe sample.

    Raises:
        InputError: `sampler` has no method `sample`, or returns invalid examples.
    """
    if not hasattr(sampler, "sample"):
        raise InputError("data.source: a source needs a method sample(generator, client, size).")
    features, targets = _sample_examples(sampler, 0, 0, 0, 2)
    possible_class_count, target_count = 0, 1 if targets is None else targets[0].size
    if target_count > 1 and getattr(sampler, "classes", 0):
        raise InputError(
            "data.source: a source with `classes` must return one target per point, not "
            f"{target_count}."
        )
    if (
        targets is not None
        and target_count == 1
        and not hasattr(sampler, "classes")
        and not (targets % 1).any()
    ):
        possible_class_count = count_possible_classes(
            np.ravel(_sample_examples(sampler, 0, 0, 0, _PROBE_SAMPLE_SIZE)[1])  # type: ignore[arg-type]
        )
    spec = DataSpec(
        features.shape[1],
        targets is not None,
        getattr(sampler, "classes", 0),
        possible_class_count,
        target_count=target_count,
    )
    population_fields = {
        "two_stage": hasattr(sampler, "state"),
        "traits": tuple(getattr(sampler, "traits", ())),
    }
    return Source(
        spec,
        config.build_population().model_copy(update=population_fields),
        partial(_draw_datasets, sampler, spec),
    )


def _draw_datasets(sampler: Sampler, spec: DataSpec, request: SampleRequest) -> PackedDatasets:
    set_arguments = zip(
        request.client_keys,
        request.set_keys,
        request.clients.tolist(),
        request.sizes.tolist(),
        strict=True,
    )
    features, targets = zip(
        *(_sample_examples(sampler, *arguments) for arguments in set_arguments), strict=True
    )
    if other_counts := {part.shape[1] for part in features} - {spec.feature_count}:
        raise InputError(
            f"data.source: every point must have {spec.feature_count} features, as the first had, "
            f"not {min(other_counts)}."
        )
    if spec.has_target and any(np.size(part) != len(part) * spec.target_count for part in targets):
        raise InputError(
            f"data.source: every point must have as many targets as the first, {spec.target_count}."
        )
    data = PackedDatasets.from_arrays(
        np.concatenate(features),
        np.concatenate(targets) if spec.has_target else None,
        request.sizes,
    )
    if not (np.isfinite(data.features).all() and np.isfinite(data.targets).all()):
        raise InputError("data.source: sample() returned NaN or Inf.")
    if (
        spec.class_count
        and not (is_valid := np.isin(data.targets, np.arange(spec.class_count))).all()
    ):
        raise InputError(
            f"data.source: targets must be integers from 0 to {spec.class_count - 1}, not "
            f"{data.targets[~is_valid][0]:g}."
        )
    return data


def _sample_examples(
    sampler: Sampler, state_key: int, key: int, client: int, size: int
) -> tuple[Array, Array | None]:
    client_or_state = (
        sampler.state(np.random.default_rng(state_key), client)
        if hasattr(sampler, "state")
        else client
    )
    examples = sampler.sample(np.random.default_rng(key), client_or_state, size)
    features, targets = examples if isinstance(examples, tuple) else (examples, None)
    if len(features) != size or (
        targets is not None and size not in (np.size(targets), *np.shape(targets)[:1])
    ):
        raise InputError(
            f"data.source: sample() must return {size} points, each with its target, but returned "
            f"{len(features)} points and {0 if targets is None else np.size(targets)} target values."
        )
    if targets is not None:
        targets = np.reshape(targets, size if np.size(targets) == size else (size, -1))
    return np.reshape(features, (size, -1)), targets
