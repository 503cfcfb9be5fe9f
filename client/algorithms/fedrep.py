"""FedRep (Collins, Hassani, Mokhtari and Shakkottai, 2021)."""

from typing import ClassVar

import numpy as np

from fedgap.client.algorithms.base import Choice, ClientContext, Speech
from fedgap.client.algorithms.sgd import Sgd
from fedgap.protocol.arrays import Array, Floats
from fedgap.protocol.config.study import Count


class FedRep(Sgd):
    """Alternates between the head, which `model.private` names, and the shared body.

    A round trains the head for `head_steps` with the body frozen, and then the body with the head
    frozen. `personal_steps` train only the head. With no server this is `sgd`.
    """

    needs_private_parameters: ClassVar = True

    head_steps: Count = 10

    def estimate_epochs(self, sample_counts: Array) -> Array:
        return super().estimate_epochs(sample_counts) * (
            1 + self.head_steps / self.optimizer_config.count_steps(sample_counts)
        )

    def speak(self, turn: ClientContext) -> Speech:
        if turn.is_local_only:
            return super().speak(turn)
        head_mask, body_options = _get_head_mask(turn), self.get_train_options(turn, masked=True)
        head_options = self.get_train_options(turn, masked=True, steps=self.head_steps, epochs=None)
        models = turn.train(corrections=head_mask, **head_options)
        return Speech(turn.train(models, corrections=1 - head_mask, **body_options) - turn.held)

    def finish(self, turn: ClientContext) -> Choice:
        if turn.is_local_only:
            return super().finish(turn)
        return Choice(self.personalize_models(turn, turn.held, _get_head_mask(turn), masked=True))


def _get_head_mask(turn: ClientContext) -> Floats:
    return np.broadcast_to(turn.personal.astype(np.float32), turn.held.shape)
