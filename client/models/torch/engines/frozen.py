"""The frozen part of a module: all that it computes before anything that is trained."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from torch import Tensor, nn

from fedgap.client.models.torch.functional import FunctionalModule
from fedgap.client.models.torch.tracing.tracer import StopTracingError, Tracer
from fedgap.client.models.torch.vector import VectorLayout

MIN_CACHED_MACS = 4e6  # per row; below this, batched recomputation is cheaper
_MAX_CACHE_BYTES = 2**29

FrozenPart = Callable[[Tensor], list[Tensor]]  # from features, tensors whose first axis is the row


class ActivationCache:
    """Caches the outputs of a frozen part for each row.

    Rows are computed one at a time, since the batch shape affects rounding. A result is thus
    independent of which rows the process evaluated before.
    """

    def __init__(self, part: FrozenPart) -> None:
        self._part = part
        self._results: dict[int, list[Tensor]] = {}  # by a checksum of the row's features

    def __call__(self, features: Tensor) -> list[Tensor]:
        results, contents = [], features.reshape(len(features), -1).view(torch.uint8).numpy()
        for row, content in enumerate(contents):
            checksum = xxhash.xxh3_128_intdigest(content)
            if (result := self._results.get(checksum)) is None:
                result = self._part(features[row : row + 1])
                row_bytes = sum(tensor.nbytes + 500 for tensor in result)
                if len(self._results) * row_bytes < _MAX_CACHE_BYTES:
                    self._results[checksum] = result
            results.append(result)
        return [torch.cat(parts) for parts in zip(*results, strict=True)]

    def deduplicate_with(self, other: FrozenPart | None, features: Tensor) -> ActivationCache:
        """Return `other` if it is a cache with the same results on `features`, and otherwise this one."""
        if isinstance(other, ActivationCache):
            results, other_results = self(features), other(features)
            if len(results) == len(other_results) and all(
                map(torch.equal, results, other_results, strict=True)
            ):
                return other
        return self


class LayerCache(NamedTuple):
    """Frozen layers of a real module, and their outputs."""

    layers: Sequence[nn.Module]
    outputs: ActivationCache

    @contextmanager
    def patch_layer_outputs(self, features: Tensor) -> Iterator[None]:
        """Within this context, make each layer return its cached output for `features`."""

        def create_constant(output: Tensor) -> Any:
            return lambda *_, **__: output

        for layer, output in zip(self.layers, self.outputs(features), strict=True):
            vars(layer)["forward"] = create_constant(output)
        try:
            yield
        finally:
            for layer in self.layers:
                del vars(layer)["forward"]


def create_input_part(function: FunctionalModule, input_count: int) -> FrozenPart:
    """Return the part that gives a compiled program's inputs, in the module's current mode."""
    is_training, layout = function.module.training, function.layout
    tensors = function.bind_vectors(torch.from_numpy(layout.read_vector(function.module)))

    def compute_inputs(features: Tensor) -> list[Tensor]:
        if function.module.training != is_training:
            function.module.train(is_training)
        with torch.enable_grad():
            return Tracer(
                function, tensors, features, np.zeros(1, np.uint64), input_count
            ).frozen_inputs

    return compute_inputs


def create_layer_part(module: nn.Module, layers: Sequence[nn.Module]) -> FrozenPart:
    """Return the part that gives the outputs of `layers`. It runs `module` no further than that."""

    def compute_outputs(features: Tensor) -> list[Tensor]:
        outputs: list[Tensor] = []

        def record_output(_: nn.Module, __: object, output: Tensor) -> None:
            outputs.append(output.detach().clone())
            if len(outputs) == len(layers):
                raise StopTracingError

        with ExitStack() as hooks, torch.no_grad(), suppress(StopTracingError):
            for layer in layers:
                hooks.enter_context(layer.register_forward_hook(record_output, prepend=True))
            module(features.clone())
        return outputs

    return compute_outputs


def find_frozen_layers(
    module: nn.Module, layout: VectorLayout, features: Tensor
) -> dict[str, nn.Module]:
    """Return by path the largest layers that run, once each, before any trained weight or random draw.

    Only those count that have weights and return one tensor of rows.
    """
    generator_state = torch.get_rng_state()
    calls: list[nn.Module] = []
    selected: list[nn.Module] = []
    paths = {
        layer: path
        for path, layer in module.named_modules()
        if path and not any(name.startswith(f"{path}.") for name in layout.sizes)
    }

    def record_call(layer: nn.Module, _: object, output: object) -> None:
        calls.append(layer)
        if isinstance(output, Tensor) and output.shape[:1] == features.shape[:1]:
            has_drawn = not torch.equal(generator_state, torch.get_rng_state())
            has_weights = any(True for _ in layer.parameters())
            if has_weights and not (output.requires_grad or has_drawn or "forward" in vars(layer)):
                descendants = set(layer.modules())
                selected[:] = [other for other in selected if other not in descendants] + [layer]

    with ExitStack() as hooks:
        for layer in paths:
            hooks.enter_context(layer.register_forward_hook(record_call))
        module(features.clone())
    return {paths[layer]: layer for layer in selected if calls.count(layer) == 1}
