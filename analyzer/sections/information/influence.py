"""Influence functions: the effect on a term of one more observation (condition, outcome).

Each is defined up to a constant. Its mean over a dataset's runs is that dataset's influence value.
`conditions` and `outcomes` are the two marginal distributions.
"""

import numpy as np

from fedgap.protocol.arrays import Doubles


def compute_product_influence(values: Doubles, conditions: Doubles, outcomes: Doubles) -> Doubles:
    """Return [condition, outcome] the influence on the mean of `values` under P_X P_Y."""
    influence: Doubles = (values @ outcomes)[:, None] + conditions @ values
    return influence


def compute_lautum_influence(densities: Doubles, conditions: Doubles, outcomes: Doubles) -> Doubles:
    """Return [condition, outcome] the influence on L. `densities` is log dP_XY / dP_X P_Y."""
    return -compute_product_influence(densities, conditions, outcomes) - np.exp(-densities)


def compute_gibbs_influence(
    log_ratios: Doubles, conditions: Doubles, outcomes: Doubles, on_marginal: bool
) -> Doubles:
    """Return [condition, outcome] the influence on the divergence from the marginal to Gibbs.

    `log_ratios` is log dGibbs / dP_Y. `on_marginal` is whether the reference is P_Y itself.
    """
    reference_influence = conditions @ np.exp(log_ratios) if on_marginal else 0.0
    return reference_influence - compute_product_influence(log_ratios, conditions, outcomes)
