"""The Gibbs algorithm on a loss table ([B] Definition 13), biased towards the server's vote."""

from typing import ClassVar, cast

import numpy as np

from fedgap.client.algorithms.base import Algorithm, Choice, ClientContext, Speech
from fedgap.client.models.base import Model
from fedgap.client.models.table import LossTableModel
from fedgap.protocol import keys, logspace
from fedgap.protocol.arrays import Array, Doubles, Floats
from fedgap.protocol.config.components import Options
from fedgap.protocol.config.distributions import validate_distribution
from fedgap.protocol.config.study import NonZero, broadcast_to_clients
from fedgap.protocol.errors import InputError


class Gibbs(Options, Algorithm):
    """Samples each vote, and the final model, from a Gibbs distribution.

    After receiving the vote u, p(θ) ∝ prior(θ) exp(trust · [θ = u] - L_k(z_k, θ) / temperature).
    Every option may be a list with one value per client.
    """

    sends_votes: ClassVar = True

    temperature: NonZero | list[NonZero] = 1.0
    trust: float | list[float] = 1.0
    prior: list[float] | list[list[float]] | None = None

    @property
    def traits(self) -> tuple[str, ...]:  # type: ignore[override]
        return ("conforming", "myopic", *(() if np.any(self.trust) else ("non-federated",)))

    def check_study(self, model: Model, client_count: int) -> None:
        """Raise `InputError` if an option's shape does not match the table or `client_count`."""
        broadcast_to_clients(self.temperature, client_count, "client.temperature")
        broadcast_to_clients(self.trust, client_count, "client.trust")
        if self.prior is not None and isinstance(model, LossTableModel):
            shape = validate_distribution(self.prior, "client.prior").shape
            if shape not in ((model.model_count,), (client_count, model.model_count)):
                raise InputError(
                    f"client.prior: expected {model.model_count} probabilities, one per model, "
                    f"or {client_count} such rows, one per client, but received shape {shape}."
                )

    def compute_log_probabilities(
        self, risks: Doubles, last_votes: Array, clients: Array
    ) -> Doubles:
        """Return the log-probabilities [case, model] of the Gibbs distribution.

        Args:
            risks: [case, model] The empirical risks L_k.
            last_votes: [case] The last vote received, or -1.
            clients: [case] The client's index.
        """
        logits = -risks / _select_by_client(np.asarray(self.temperature), clients, 0)[..., None]
        trust = _select_by_client(np.asarray(self.trust), clients, 0)[..., None]
        logits += trust * (last_votes[:, None] == np.arange(risks.shape[1]))
        if self.prior is not None:
            logits += _select_by_client(logspace.to_log_space(self.prior), clients, 1)
        return logspace.normalize_log_weights(logits)

    def speak(self, turn: ClientContext) -> Speech:
        votes, probabilities = self._sample_models(turn)
        return Speech(
            votes,
            probabilities=probabilities[np.arange(len(probabilities)), votes[:, 0].astype(int)],
        )

    def finish(self, turn: ClientContext) -> Choice:
        models, probabilities = self._sample_models(turn)
        columns = cast(LossTableModel, turn.model).compute_report_columns(turn.data, turn.sets)
        return Choice(models, law=probabilities, columns=columns)

    def _sample_models(self, turn: ClientContext) -> tuple[Floats, Doubles]:
        """Return a sample [replica, 1] and its distribution [replica, model]."""
        risks = cast(LossTableModel, turn.model).compute_risk_table(turn.data)[turn.sets]
        probabilities = np.exp(self.compute_log_probabilities(risks, turn.held[:, 0], turn.clients))
        return keys.draw_categorical(turn.own_keys, probabilities, 1).astype(
            np.float32
        ), probabilities


def _select_by_client(values: Doubles, clients: Array, value_ndim: int) -> Doubles:
    """Index `values` by `clients` if it has a client axis before its `value_ndim` axes."""
    return values[clients] if values.ndim > value_ndim else values
