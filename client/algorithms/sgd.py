"""Local gradient descent, the client of FedAvg (McMahan et al., 2017)."""

from dataclasses import replace
from typing import Any, Self

import numpy as np
from pydantic import Field, model_validator

from fedgap.client.algorithms import schedules
from fedgap.client.algorithms.base import Algorithm, Choice, ClientContext, Speech
from fedgap.client.models.base import Model, OptimizerConfig
from fedgap.protocol.arrays import Array, Floats
from fedgap.protocol.config.components import Options
from fedgap.protocol.config.study import Count, NonNegative, Positive
from fedgap.protocol.errors import InputError

DEFAULT_STEPS = 5
MAX_STEPS = 10_000_000  # per call; Ctrl-C cannot interrupt a running kernel


class Sgd(Options, Algorithm):
    """Trains from the global model and sends the update. The other gradient methods subclass it."""

    lr: NonNegative = 0.05
    steps: Count | None = Field(None, le=MAX_STEPS)
    epochs: Count | None = Field(None, le=MAX_STEPS)
    batch_size: Count | None = None
    momentum: float = Field(0, ge=0, lt=1)
    weight_decay: NonNegative = 0
    clip: Positive | None = None
    schedule: str = "constant"
    personal_steps: int = Field(0, ge=0, le=MAX_STEPS)

    @model_validator(mode="after")
    def _check_steps_or_epochs(self) -> Self:
        if self.steps and self.epochs:
            raise InputError("client: set steps or epochs, not both.")
        return self

    @property
    def traits(self) -> tuple[str, ...]:  # type: ignore[override]
        is_satisfied = {
            "deterministic": not self.batch_size,
            "conforming": True,
            "downlink-only": not self.personal_steps,
        }
        return tuple(trait for trait in is_satisfied if is_satisfied[trait])

    @property
    def optimizer_config(self) -> OptimizerConfig:
        """One round's optimizer settings, before the schedule scales the learning rate."""
        return OptimizerConfig(
            self.lr,
            steps=None if self.epochs else self.steps or DEFAULT_STEPS,
            epochs=self.epochs,
            batch_size=self.batch_size,
            momentum=self.momentum,
            weight_decay=self.weight_decay,
            clip=self.clip,
        )

    def check_study(self, model: Model, client_count: int) -> None:
        schedules.resolve_schedule(self.schedule)

    def estimate_epochs(self, sample_counts: Array) -> Array:
        batch_fraction = np.minimum((self.batch_size or sample_counts) / sample_counts, 1)
        epochs: Array = self.optimizer_config.count_steps(sample_counts) * batch_fraction
        return epochs

    def speak(self, turn: ClientContext) -> Speech:
        """Compute the update. Moments are reset every round, unless there is no server."""
        moments = turn.memory
        if moments is None and turn.is_local_only and (self.optimizer_config.adam or self.momentum):
            moments = np.zeros((len(turn.sets), 2 * turn.model.parameter_count + 1), np.float32)
        return Speech(self.compute_update(turn, moments=moments), moments)

    def finish(self, turn: ClientContext) -> Choice:
        return Choice(self.personalize_models(turn, turn.held[:, : turn.model.parameter_count]))

    def personalize_models(
        self,
        turn: ClientContext,
        models: Floats,
        corrections: Floats | None = None,
        **overrides: Any,
    ) -> Floats:
        """Fine-tune `models` for `personal_steps`, with `overrides` of the optimizer settings."""
        models = np.ascontiguousarray(models)
        if not self.personal_steps:
            return models
        config = replace(self.optimizer_config, steps=self.personal_steps, epochs=None, **overrides)
        return turn.model.train(models, turn.data, turn.sets, turn.batch_keys, config, corrections)

    def get_train_options(self, turn: ClientContext, **overrides: Any) -> dict[str, Any]:
        """Return this round's keyword arguments of `turn.train`, with `overrides` applied."""
        lr = self.lr * schedules.compute_lr_factor(self.schedule, turn.round, turn.rounds)
        return vars(replace(self.optimizer_config, lr=lr, **overrides))

    def compute_update(
        self, turn: ClientContext, corrections: Floats | None = None, moments: Floats | None = None
    ) -> Floats:
        """Train for one round, and return the change [replica, parameter] from the global model."""
        update = turn.train(
            corrections=corrections, moments=moments, **self.get_train_options(turn)
        )
        update -= turn.held[:, : turn.model.parameter_count]
        return update
