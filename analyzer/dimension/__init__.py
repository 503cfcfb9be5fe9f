"""The intrinsic dimension of a table, and the heterogeneity of its clients."""

from fedgap.analyzer.dimension.estimation import dimension
from fedgap.analyzer.report.terminal import PrintableResult

__all__ = ["describe", "dimension"]


def describe(result: PrintableResult) -> str:
    """Return a `result` of `dimension` as the text that `fedgap dimension` prints."""
    return str(result)
