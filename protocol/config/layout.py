"""The layout of a message: the named tensors that make up its vector."""

import math
from collections.abc import Sequence
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Literal

import numpy as np

from fedgap.protocol.arrays import Mask
from fedgap.protocol.config.components import Options
from fedgap.protocol.errors import InputError

TensorRole = Literal["shared", "vote", "variate", "personal", "private"]


class TensorSpec(Options):
    """One tensor of a client's state. Its role determines what a message contains for it.

    - shared: a delta, which the receiver adds to its copy;
    - vote: the index of one of `choices` models, which replaces the previous index;
    - variate: a delta of a control variate, which the server averages over all clients;
    - personal: nothing. Each client trains a local copy, which costs no bits;
    - private: nothing. It is frozen, and is not part of the parameter vector.
    """

    name: str
    shape: tuple[int, ...]
    role: TensorRole = "shared"
    choices: int = 0
    aliases: tuple[str, ...] = ()  # other names, if layers are tied

    def match_name(self, pattern: str) -> bool:
        """Return whether the glob `pattern` matches a name of this tensor or of a parent layer."""
        names = (self.name, *self.aliases)
        return any(fnmatchcase(name, glob) for name in names for glob in (pattern, f"{pattern}.*"))


class MessageLayout(Options):
    """The order of a message's vector: shared tensors, then any vote, then control variates."""

    tensors: tuple[TensorSpec, ...]

    @cached_property
    def shared(self) -> slice:
        """The coordinates of the model delta."""
        return slice(0, self.count_elements("shared"))

    @cached_property
    def vote(self) -> slice:
        """The coordinates of the vote."""
        return slice(self.shared.stop, self.shared.stop + self.count_elements("vote"))

    @cached_property
    def variates(self) -> slice:
        """The coordinates of the control variates."""
        return slice(self.vote.stop, self.vote.stop + self.count_elements("variate"))

    @property
    def model(self) -> slice:
        """The coordinates of the model, as parameters or as a vote."""
        return slice(0, self.vote.stop)

    @property
    def choices(self) -> int:
        """The number of models to vote for, or 0 if messages are updates."""
        return max(tensor.choices for tensor in self.tensors)

    def get_personal_mask(self) -> Mask:
        """Return [parameter] which parameters of the full model are personal."""
        model_tensors = [
            tensor for tensor in self.tensors if tensor.role in ("shared", "personal", "vote")
        ]
        sizes = [math.prod(tensor.shape) for tensor in model_tensors]
        return np.repeat([tensor.role == "personal" for tensor in model_tensors], sizes)

    def mark_personal(self, patterns: Sequence[str]) -> MessageLayout:
        """Return a copy in which the shared tensors that match `patterns` are personal.

        Raises:
            InputError: A pattern matches no tensor.
        """
        tensors_by_name = {tensor.name: tensor for tensor in self.tensors if tensor.role != "vote"}
        names, personal_names = list(tensors_by_name), set[str]()
        for pattern in patterns:
            matched_names = [
                name for name, tensor in tensors_by_name.items() if tensor.match_name(pattern)
            ]
            if not matched_names:
                name_list = ", ".join(
                    names if len(names) <= 12 else [*names[:6], "...", *names[-6:]]
                )
                raise InputError(
                    f"model.private: {pattern!r} matches none of the model's tensors: {name_list}."
                )
            personal_names.update(matched_names)
        tensors = (
            tensor.model_copy(update={"role": "personal"})
            if tensor.name in personal_names and tensor.role == "shared"
            else tensor
            for tensor in self.tensors
        )
        return MessageLayout(tensors=tuple(tensors))

    def has_role(self, role: TensorRole) -> bool:
        """Return whether any tensor has `role`."""
        return any(tensor.role == role for tensor in self.tensors)

    def add_variates(self) -> MessageLayout:
        """Return a copy with a control variate for each shared tensor."""
        variates = [
            TensorSpec(name=f"{tensor.name}.variate", shape=tensor.shape, role="variate")
            for tensor in self.tensors
            if tensor.role == "shared"
        ]
        return MessageLayout(tensors=(*self.tensors, *variates))

    def count_elements(self, role: TensorRole) -> int:
        """Return the total number of elements in the tensors that have `role`."""
        return sum(math.prod(tensor.shape) for tensor in self.tensors if tensor.role == role)
