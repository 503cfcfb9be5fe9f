"""SCAFFOLD (Karimireddy et al., 2020), with option II for the control variates."""

from typing import ClassVar

import numpy as np

from fedgap.client.algorithms import schedules
from fedgap.client.algorithms.base import ClientContext, Speech
from fedgap.client.algorithms.sgd import Sgd
from fedgap.protocol.config.study import Positive


class Scaffold(Sgd):
    """Steps along gradient + c - c_k. The update and the variate share one message's budget.

    Variates are sent multiplied by a round's total step size, so that they have the scale of
    updates. c_k is the sum of what the server decoded, so c is the exact mean of the c_k at any
    rate.
    """

    sends_control_variates: ClassVar = True

    lr: Positive = 0.05

    @property
    def traits(self) -> tuple[str, ...]:  # type: ignore[override]
        return tuple(trait for trait in super().traits if trait != "conforming")

    def speak(self, turn: ClientContext) -> Speech:
        nominal_steps = self.optimizer_config.steps or self.optimizer_config.epochs or 1
        global_variate = turn.held[:, turn.model.parameter_count :]
        update = self.compute_update(
            turn, (global_variate - turn.control_variates) / (self.lr * nominal_steps)
        )
        lr_factor = schedules.compute_lr_factor(self.schedule, turn.round, turn.rounds)
        if not lr_factor:  # a step of size 0 gives no estimate of the gradient
            return Speech(np.zeros_like(turn.held))
        # With momentum β, K steps equal K' = Σ_k (1 - β^k) / (1 - β) steps without it.
        steps, beta = self.optimizer_config.count_steps(turn.data.sizes[turn.sets]), self.momentum
        effective_steps = (steps - beta * (1 - beta**steps) / (1 - beta)) / (1 - beta)
        variate_scale = (nominal_steps / (lr_factor * effective_steps)).astype(np.float32)
        return Speech(
            np.concatenate([update, -global_variate - variate_scale[:, None] * update], axis=1)
        )
