"""What tests read from a run's logs."""

import numpy as np


def models(analysis):
    (log,) = analysis.run.cells
    return np.concatenate([log.read_models(block)["model"] for block in log.blocks], axis=1)
