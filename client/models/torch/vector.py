"""The mapping between a module's named tensors and a model's flat float32 vector."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from fedgap.protocol.arrays import Floats
from fedgap.protocol.config import layout
from fedgap.protocol.errors import InputError

NamedTensors = dict[str, Tensor]
_MAX_EXACT_INTEGER = 2**24  # in float32


@dataclass(frozen=True, eq=False)
class VectorLayout:
    """The vector holds the `trainable` parameters, then the `statistics`, then the `counters`.

    Every other tensor of the module is constant, and never crosses the channel.
    """

    shapes: Mapping[str, torch.Size]  # of all the module's tensors
    aliases: Mapping[str, tuple[str, ...]]  # a tied tensor's other names
    trainable: tuple[str, ...]
    statistics: tuple[str, ...] = ()  # other float tensors that training changes; they are sent
    counters: tuple[str, ...] = ()  # integer ones; each client keeps its own

    @classmethod
    def from_module(cls, module: nn.Module) -> Self:
        """Return the layout of the trainable parameters of `module` alone."""
        names_by_id: dict[int, list[str]] = {}
        for name, tensor in get_named_tensors(module, remove_duplicate=False).items():
            names_by_id.setdefault(id(tensor), []).append(name)
        return cls(
            {name: tensor.shape for name, tensor in get_named_tensors(module).items()},
            {name: tuple(aliases) for name, *aliases in names_by_id.values()},
            tuple(name for name, tensor in module.named_parameters() if tensor.requires_grad),
        )

    @cached_property
    def sizes(self) -> dict[str, int]:
        """The element count of each tensor in the vector, in the vector's order."""
        names = self.trainable + self.statistics + self.counters
        return {name: self.shapes[name].numel() for name in names}

    @cached_property
    def size(self) -> int:
        """The length of the vector."""
        return sum(self.sizes.values())

    @property
    def trainable_size(self) -> int:
        """The number of trainable values, which come first."""
        return sum(self.sizes[name] for name in self.trainable)

    @property
    def offsets(self) -> dict[str, int]:
        """The index at which each tensor starts."""
        starts = itertools.accumulate(self.sizes.values(), initial=0)
        return dict(zip(self.sizes, starts, strict=False))

    def describe_tensors(self) -> tuple[layout.TensorSpec, ...]:
        """Return the vector's tensors in their order, then the constant ones, with their roles."""
        roles: dict[str, layout.TensorRole] = dict.fromkeys(
            self.trainable + self.statistics, "shared"
        )
        roles |= dict.fromkeys(self.counters, "personal")
        return tuple(
            layout.TensorSpec(
                name=name,
                shape=self.shapes[name],
                role=roles.get(name, "private"),
                aliases=self.aliases[name],
            )
            for name in dict.fromkeys([*roles, *self.shapes])
        )

    def read_vector(self, module: nn.Module) -> Floats:
        """Return the vector of the current values of `module`.

        Raises:
            InputError: A counter is too large for float32 to hold it exactly.
        """
        tensors = get_named_tensors(module)
        for name in self.counters:
            if (tensors[name].long().abs() > _MAX_EXACT_INTEGER).any():
                raise InputError(
                    f"model.kind: training changes the integer tensor {name!r}, whose values must "
                    f"stay within ±{_MAX_EXACT_INTEGER:,} for each client to keep them."
                )
        parts = [tensors[name].detach().flatten().float() for name in self.sizes]
        return torch.cat(parts).cpu().numpy()

    def split_vectors(self, vectors: Tensor) -> NamedTensors:
        """Return views of `vectors` [..., parameter] by tensor name, each in its tensor's shape."""
        parts = torch.split(vectors[..., : self.size], list(self.sizes.values()), -1)
        return {
            name: part.view(vectors.shape[:-1] + self.shapes[name])
            for name, part in zip(self.sizes, parts, strict=True)
        }


class TensorLoader:
    """Writes values into the parameters and buffers of a module, persistent or not."""

    def __init__(self, module: nn.Module) -> None:
        self.tensors, self._variance_names = get_named_tensors(module), find_variance_names(module)

    @torch.no_grad()
    def load_values(self, values: Mapping[str, Tensor]) -> None:
        """Copy float32 `values` into the tensors of the same names."""
        for name, value in values.items():
            if name in self._variance_names:
                value = value.abs()
            tensor = self.tensors[name]
            tensor.copy_(value if tensor.is_floating_point() else value.round())


def get_named_tensors(module: nn.Module, remove_duplicate: bool = True) -> NamedTensors:
    """Return the parameters and then the buffers of `module`."""
    return dict(module.named_parameters(remove_duplicate=remove_duplicate)) | dict(
        module.named_buffers(remove_duplicate=remove_duplicate)
    )


def get_norm_layers(module: nn.Module) -> dict[str, _NormBase]:
    """Return the BatchNorm and InstanceNorm layers, by the prefix of their tensors' names."""
    return {
        f"{path}.".lstrip("."): layer
        for path, layer in module.named_modules()
        if isinstance(layer, _NormBase)
    }


def find_variance_names(module: nn.Module) -> set[str]:
    """Return the names of the running variances, which are loaded by their magnitude.

    Quantization can take a variance below 0. Its magnitude is about that of the error, and a safer
    divisor than 0.
    """
    return {f"{prefix}running_var" for prefix in get_norm_layers(module)}
