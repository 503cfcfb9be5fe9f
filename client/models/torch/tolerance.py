"""Whether two results differ by float32 rounding alone."""

import torch
from torch import Tensor

RELATIVE_TOLERANCE = 1e-4


def is_close(expected: Tensor, actual: Tensor) -> bool:
    """Return whether all elements agree, relative to the largest finite one of `expected`."""
    if expected.shape != actual.shape:
        return False
    expected, actual = expected.detach().double(), actual.detach().double()
    scale = float(expected.nan_to_num(0, 0, 0).abs().max()) if expected.numel() else 0
    return torch.allclose(expected, actual, 0, RELATIVE_TOLERANCE * scale, equal_nan=True)
