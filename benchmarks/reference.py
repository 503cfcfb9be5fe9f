"""The reference job, and one federation of it for peers to repeat."""

import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import torch
from torch import nn

import fedgap
from fedgap.client.runner.block_context import BlockContext
from fedgap.client.runner.client_batch import ClientBatch
from fedgap.client.runner.client_components import ClientComponents
from fedgap.client.runner.client_state import ClientState
from fedgap.protocol.arrays import Floats

CLIENTS, POINTS, ROUNDS, STEPS, LR = 10, 50, 20, 5, 0.05
STUDY = {
    "clients": CLIENTS,
    "rounds": ROUNDS,
    "data": {"source": "low-dim", "samples": POINTS},
    "model": {"kind": "mlp", "hidden": [30, 30]},
    "client": {"algorithm": "sgd", "steps": STEPS, "lr": LR},
}
TWO_BITS = {"uplink.bits_per_parameter": 2, "downlink.bits_per_parameter": 2}


def build_network() -> nn.Sequential:
    return nn.Sequential(
        nn.Linear(30, 30), nn.ReLU(), nn.Linear(30, 30), nn.ReLU(), nn.Linear(30, 1)
    )


@dataclass(frozen=True)
class Federation:
    """The data, the start and the final model of the study's first federation."""

    sets: list[tuple[torch.Tensor, torch.Tensor]]
    start: Floats
    final: Floats

    @classmethod
    def from_study(cls, rounds: int = ROUNDS) -> Self:
        with tempfile.TemporaryDirectory() as out:
            settings = {"replicates.datasets": 2, "rounds": rounds}
            analysis = fedgap.run(STUDY, out, "local", 1, settings, quiet=True)
            (log,) = analysis.run.cells
            (block,) = log.blocks
            final = log.read_models(block)["model"][0, 0, 0]
        cohort = ClientBatch.from_clients(
            BlockContext(log.cell, ClientComponents.from_study(log.cell.study, Path()), block),
            range(CLIENTS),
        )
        features = torch.tensor(cohort.data.features).reshape(
            CLIENTS, block.dataset_count, POINTS, -1
        )
        targets = torch.tensor(cohort.data.targets).reshape(CLIENTS, block.dataset_count, POINTS, 1)
        return cls(
            list(zip(features[:, 0], targets[:, 0], strict=True)),
            ClientState(cohort).global_parameters[0],
            final,
        )

    def build_initial_network(self) -> nn.Sequential:
        """The model at its start."""
        model = build_network()
        nn.utils.vector_to_parameters(torch.tensor(self.start), model.parameters())
        return model

    def check_final_model(self, network: nn.Module) -> None:
        """A peer did the same work if it ends at the same model."""
        final = nn.utils.parameters_to_vector(network.parameters()).detach().numpy()
        np.testing.assert_allclose(
            final, self.final, atol=1e-3 * np.abs(self.final - self.start).max()
        )
