"""Per-example results: the loss, the margin and the misclassification flag."""

from typing import NamedTuple, Self

import numpy as np

from fedgap.protocol.arrays import Floats, Mask


class ExampleScores(NamedTuple):
    """Per-example results, each [row].

    A classifier's margin is log(p / (1 - p)), where p is the predicted probability of the true
    class. For a scalar target it is the residual, output - target, and for a vector target the
    residual's norm.
    """

    loss: Floats
    margin: Floats
    wrong: Mask

    @classmethod
    def from_logits(cls, logits: Floats, labels: Floats) -> Self:
        """Compute cross-entropy scores from `logits` [row, class] and `labels` [row]."""
        other_logits = logits.T.copy()
        label_index = (labels.astype(np.int64), np.arange(len(labels)))
        is_misclassified = logits.argmax(axis=1) != label_index[0]
        margin = other_logits[label_index]
        other_logits[label_index] = -np.inf
        max_logit = other_logits.max(axis=0, initial=-np.inf)
        margin -= max_logit + np.log(np.exp(other_logits - max_logit).sum(axis=0))
        return cls(np.logaddexp(np.float32(0), -margin), margin, is_misclassified)

    @classmethod
    def from_regression_outputs(cls, outputs: Floats, targets: Floats) -> Self:
        """Compute squared-loss scores from `outputs` [row, output] and `targets` of the same size."""
        residuals = outputs - targets.reshape(outputs.shape)
        loss = np.einsum("ro,ro->r", residuals, residuals)
        margin = residuals[:, 0] if outputs.shape[1] == 1 else np.sqrt(loss)
        return cls(loss, margin, np.zeros(len(loss), bool))
