"""The network size that Theorems 7 and 8 of Chakraborty and Bartlett prescribe."""

import bisect
import math
from collections.abc import Sequence
from typing import Any

from pydantic import Field

from fedgap.protocol.config.components import Options
from fedgap.protocol.errors import InputError


class NetworkSizing(Options):
    """With N = m n / (Δ n + 1), for m clients of n points on average:

        L = depth_constant log N
        W = weights_constant N^(s / (2β + s)) log N
        log B = bound_constant log N

    That is Theorem 8, and at Δ = 0 it is Theorem 7. Both hold only up to the constants.
    """

    beta: float | None = Field(None, gt=0)  # β, the true function's smoothness
    intrinsic_dimension: float | None = Field(None, gt=0)  # s
    delta: float = Field(0, ge=0, le=1)  # Δ, equation (6)
    depth_constant: float = Field(1, gt=0, le=100)
    weights_constant: float = Field(1, gt=0, le=1e9)
    bound_constant: float = Field(1, gt=0, le=10)

    def compute_hidden_widths(
        self, feature_count: int, output_count: int, bias: bool, samples: Sequence[int]
    ) -> tuple[list[int], dict[str, Any]]:
        """Return the largest equal hidden widths that L and W allow, and the theorem's quantities."""
        if self.beta is None or self.intrinsic_dimension is None:
            missing = "beta" if self.beta is None else "intrinsic_dimension"
            raise InputError(
                f"model.{missing}: missing. Sizing a network takes beta and intrinsic_dimension."
            )
        effective_samples = sum(samples) / (self.delta * sum(samples) / len(samples) + 1)
        if effective_samples <= 1:
            raise InputError(
                f"model.delta: these clients count as {effective_samples:.3g} independent "
                "samples, too few to size a network; expected more than 1. Add clients, or set model.hidden."
            )
        exponent = self.intrinsic_dimension / (2 * self.beta + self.intrinsic_dimension)
        depth = max(2, round(self.depth_constant * math.log(effective_samples)))
        scale = effective_samples**exponent * math.log(effective_samples)
        max_weights = math.floor(self.weights_constant * scale)

        def count_weights(width: int) -> int:
            hidden_weights = (depth - 2) * (width + bias) * width
            return (feature_count + bias) * width + hidden_weights + (width + bias) * output_count

        width = bisect.bisect_right(range(1, max_weights + 1), max_weights, key=count_weights)
        if not width:
            raise InputError(
                f"model.weights_constant: W = {max_weights} is too few for {depth} layers on "
                f"{feature_count} features. The smallest valid constant is "
                f"{math.ceil(100 * count_weights(1) / scale) / 100:g}."
            )
        return [width] * (depth - 1), {
            "theorem": 8 if self.delta else 7,
            "effective_samples": effective_samples,
            "allowed_weights": max_weights,
            "allowed_bound": effective_samples**self.bound_constant,
        }
