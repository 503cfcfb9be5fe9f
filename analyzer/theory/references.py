"""The temperatures and reference measures of a study's Gibbs measures."""

from typing import NamedTuple, Self

import numpy as np

from fedgap.analyzer.theory.family import Family
from fedgap.analyzer.theory.joint import Joint
from fedgap.protocol.arrays import Doubles
from fedgap.protocol.config.cell import ResolvedConfig
from fedgap.protocol.config.study import broadcast_to_clients


class GibbsReferences(NamedTuple):
    """Q_Θ is a Gibbs client's prior, and otherwise the model's marginal. Q_Z is P_{Z_k}."""

    lambdas: Doubles  # [client]
    alphas: Doubles  # [client]
    priors: Doubles | None  # [client, model]

    @classmethod
    def from_config(cls, cell: ResolvedConfig) -> Self:
        """Read `analysis.lambda`, `analysis.alpha` and the clients' priors from `cell`."""
        analysis, client_count, priors = cell.study.analysis, cell.preamble.clients, None
        if cell.study.client.algorithm == "gibbs":
            prior_weights = np.array(
                cell.study.client.options.get("prior") or [1] * cell.preamble.layout.choices, float
            )
            priors = np.broadcast_to(
                prior_weights / prior_weights.sum(-1, keepdims=True),
                (client_count, prior_weights.shape[-1]),
            )
        return cls(
            np.array(broadcast_to_clients(analysis.lambda_, client_count, "analysis.lambda")),
            np.array(broadcast_to_clients(analysis.alpha, client_count, "analysis.alpha")),
            priors,
        )

    def build_data_dependent(self, joint: Joint, client: int) -> Family:
        """Return the data-dependent family of `joint`, with the λ and prior of `client`."""
        prior = None if self.priors is None else self.priors[client]
        return joint.data_dependent(float(self.lambdas[client]), prior)

    def build_model_dependent(self, joint: Joint, client: int) -> Family:
        """Return the model-dependent family of `joint`, with the α of `client`."""
        return joint.model_dependent(float(self.alphas[client]))
