"""A torch module as a function of a flat vector, for one model or for several at once."""

import itertools
import math
from functools import partial
from typing import TypeGuard

import torch
from torch import Tensor, nn

from fedgap.client.models.torch import dropout
from fedgap.client.models.torch.batch_norm import patch_batch_norms
from fedgap.client.models.torch.objective import flatten_outputs
from fedgap.client.models.torch.vector import NamedTensors, VectorLayout, find_variance_names
from fedgap.protocol.arrays import Keys


class FunctionalModule:
    """Takes over `module`, whose vector has this `layout`.

    Every tensor outside the vector keeps the value that it has here. The module is no longer run
    as PyTorch would run it, so an engine that builds on this class must pass the trial.
    """

    def __init__(self, module: nn.Module, layout: VectorLayout) -> None:
        self.module, self.layout = module, layout
        self._dtypes = {  # the vector is float32, whatever the module computes in
            name: parameter.dtype
            for name, parameter in module.named_parameters()
            if parameter.requires_grad and parameter.dtype != torch.float32
        }
        self._buffers = dict(module.named_buffers())
        self._has_tied_tensors = any(layout.aliases.values())
        self._variance_names = find_variance_names(module)
        patch_batch_norms(module)
        for layer in module.modules():
            if type(layer) is nn.Dropout:
                layer.forward = partial(self._apply_dropout, layer)  # type: ignore[method-assign]
            if is_plain_embedding(layer):
                layer.forward = partial(_look_up_rows, layer)  # type: ignore[method-assign]
            if isinstance(layer, nn.RNNBase):
                # On CUDA it would move its weights out of the vector that the optimizer updates.
                layer.flatten_parameters = lambda: None  # type: ignore[method-assign]

    def move_to(self, device: torch.device) -> None:
        """Put the tensors that are no part of the vector on `device`."""
        self._buffers = dict(self.module.to(device).named_buffers())

    def bind_vectors(self, vectors: Tensor) -> NamedTensors:
        """Return what `__call__` needs: views of the trainable parameters, and copies of buffers."""
        views, tensors = self.layout.split_vectors(vectors), {}
        for name, buffer in self._buffers.items():
            value = views.get(name, buffer.expand(vectors.shape[:-1] + buffer.shape))
            value = value.abs() if name in self._variance_names else value
            tensors[name] = value.to(buffer.dtype, copy=True)
        return tensors | {name: views[name].detach() for name in self.layout.trainable}

    def __call__(self, tensors: NamedTensors, features: Tensor, keys: Keys | None) -> Tensor:
        """Outputs [row, output] from features [row, ...]. Dropout follows the keys, if there are any.

        With several keys, the tensors and features have a first axis of models, and the outputs
        are those of the models end to end. Buffers in `tensors` are updated.
        """
        self._keys = keys
        cast = tensors | {name: tensors[name].to(dtype) for name, dtype in self._dtypes.items()}
        if keys is None or len(keys) == 1:
            outputs = self._run_model(cast, features, None)
            tensors |= {name: cast[name] for name in self._buffers}
            return outputs
        model_indices = torch.arange(len(keys), device=features.device)[:, None]
        outputs = torch.func.vmap(self._run_stacked_model)(cast, features, model_indices)
        return outputs.flatten(0, 1)

    def _run_stacked_model(
        self, tensors: NamedTensors, features: Tensor, model_index: Tensor
    ) -> Tensor:
        bound_tensors = dict(tensors)
        outputs = self._run_model(tensors, features, model_index)
        if any(tensors[name] is not bound_tensors[name] for name in self._buffers):
            raise RuntimeError("It replaces a buffer, rather than changing it in place")
        return outputs

    def _run_model(
        self, tensors: NamedTensors, features: Tensor, model_index: Tensor | None
    ) -> Tensor:
        self._model_index, self._draw_counter = model_index, itertools.count()
        outputs = torch.func.functional_call(
            self.module, tensors, features, tie_weights=self._has_tied_tensors
        )
        return flatten_outputs(outputs, len(features))

    def _apply_dropout(self, layer: nn.Dropout, values: Tensor) -> Tensor:
        """Dropout with a mask from the model's own key, whichever models share the call."""
        if not layer.training or not layer.p:
            return values
        if self._keys is None:
            return nn.functional.dropout(values, layer.p)
        draw_index, count = next(self._draw_counter), math.prod(values.shape)
        masks = torch.from_numpy(dropout.draw_masks(self._keys, draw_index, count, layer.p))
        masks = masks.to(values.device, values.dtype)
        if self._model_index is not None:
            masks = masks.index_select(0, self._model_index)
        return values * masks.view(values.shape)


def is_plain_embedding(layer: nn.Module) -> TypeGuard[nn.Embedding]:
    """Return whether `layer` is an `nn.Embedding` whose padding row `FunctionalModule` handles."""
    return type(layer) is nn.Embedding and not (layer.sparse or layer.scale_grad_by_freq)


def _look_up_rows(layer: nn.Embedding, ids: Tensor) -> Tensor:
    """The padding row gets no gradient. Under `vmap`, PyTorch spares only the first model's."""
    rows = nn.functional.embedding(ids, layer.weight, None, layer.max_norm, layer.norm_type)
    if layer.padding_idx is None:
        return rows
    return torch.where((ids == layer.padding_idx)[..., None], rows.detach(), rows)
