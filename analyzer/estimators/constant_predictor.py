"""The constant predictor, a baseline that ignores the features."""

import numpy as np

from fedgap.analyzer.io.logs import CellLog
from fedgap.protocol.arrays import Array, Indices


def compute_constant_risks(log: CellLog, dataset_indices: Indices, metric: str) -> Array:
    """Return the constant's risks, [client, group, fitting dataset, evaluation dataset].

    Each dataset's constant is fitted to the training targets of all its clients: their mean, or the class
    frequencies with add-half smoothing, so that no class has probability 0.

    Args:
        log: The cell's logs.
        dataset_indices: [group, dataset] The evaluation groups.
        metric: "loss" or "error".
    """
    summaries = log.reports["targets"][:, dataset_indices, 0]  # [client, group, dataset, value]
    sizes = np.array(log.cell.preamble.samples)[log.reports["member"][:, dataset_indices, 0]]
    totals = np.einsum("kgd,kgdv->gdv", sizes, summaries)
    if log.cell.description.loss == "squared":
        constants = totals[..., 0] / sizes.sum(axis=0)
        means, variances = summaries[:, :, None, :, 0], summaries[:, :, None, :, 1]
        risks = np.empty(
            (*sizes.shape, dataset_indices.shape[1]), np.float32
        )  # The dtype of the logged risks.
        np.subtract(means, constants[..., None], out=risks)
        risks **= 2
        risks += variances
        return risks
    if metric == "error":
        losses = 1 - np.eye(totals.shape[-1])[totals.argmax(axis=-1)]
    else:
        losses = -np.log((totals + 0.5) / (totals + 0.5).sum(axis=-1, keepdims=True))
    return np.asarray(losses @ np.swapaxes(summaries, -1, -2))
