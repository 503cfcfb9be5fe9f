"""Ditto (Li, Hu, Beirami and Smith, 2021)."""

from typing import ClassVar

import numpy as np

from fedgap.client.algorithms.base import Choice, ClientContext, Speech
from fedgap.client.algorithms.sgd import Sgd
from fedgap.protocol.arrays import Array, Floats
from fedgap.protocol.config.study import NonNegative


class Ditto(Sgd):
    """Trains the global model w as `sgd` does, and a personal model v, which is the final model.

    v minimizes the client's risk plus (mu / 2) ‖v - w‖², and is initialized to the first w that the
    client trains from. With no server there is no w, and this is `sgd`.
    """

    adapts: ClassVar = True

    mu: NonNegative = 0.1

    def estimate_epochs(self, sample_counts: Array) -> Array:
        return 2 * super().estimate_epochs(sample_counts)

    def speak(self, turn: ClientContext) -> Speech:
        if turn.is_local_only:
            return super().speak(turn)
        options = self.get_train_options(turn, proximal=self.mu)
        personal_models = turn.train(
            _get_personal_models(turn), anchor=turn.held, advance=False, **options
        )
        return Speech(self.compute_update(turn), personal_models)

    def finish(self, turn: ClientContext) -> Choice:
        if turn.is_local_only:
            return super().finish(turn)
        models = _get_personal_models(turn)
        proximal_gradient = self.mu * (models - turn.held)
        return Choice(self.personalize_models(turn, models, proximal_gradient, proximal=self.mu))


def _get_personal_models(turn: ClientContext) -> Floats:
    if turn.memory is None:
        return turn.held
    return np.where(turn.earlier[:, None] > 0, turn.memory, turn.held)
