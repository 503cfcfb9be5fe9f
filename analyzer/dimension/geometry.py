"""Scaling and rotation of points, and the distances between them."""

from collections.abc import Iterator

import numpy as np

from fedgap.protocol.arrays import Doubles, Indices, Mask

_CHUNK_ENTRIES = 1 << 18


def find_varying_columns(points: Doubles) -> Mask:
    """Return a mask of the columns of `points` [point, column] that vary beyond rounding error."""
    if not len(points):
        return np.zeros(points.shape[1], bool)
    low, high = points.min(axis=0), points.max(axis=0)
    sample = points[:: 1 + len(points) // 1000]
    typical_range = np.ptp(np.quantile(sample, [0.05, 0.95], axis=0), axis=0).max()
    is_varying: Mask = high - low > np.maximum(
        1e-13 * np.maximum(-low, high), 1e-14 * typical_range
    )
    return is_varying


def rescale_columns(points: Doubles, standardize: bool) -> Doubles:
    """Center non-constant columns and divide by their 5-95% range, which is robust to heavy tails."""
    low, center, high = np.quantile(points[:: 1 + len(points) // 50_000], [0.05, 0.5, 0.95], axis=0)
    widths = np.where(high > low, high - low, np.ptp(points, axis=0))
    scaled: Doubles = (points - center) / (widths if standardize else widths.max())
    return scaled.clip(-1e15, 1e15, out=scaled)


def rotate_to_principal_axes(scaled: Doubles) -> Doubles:
    """Return [point, axis] coordinates of about unit norm, without the null directions."""
    norms = np.linalg.norm(scaled, axis=1, keepdims=True)
    unit = np.quantile(norms[norms > 0], 0.9)
    if scaled.shape[1] > len(scaled):
        scaled = np.linalg.qr(scaled.T).R.T
    bounded = scaled / np.maximum(norms, unit)
    eigenvalues, eigenvectors = np.linalg.eigh(bounded.T @ bounded)
    rotated: Doubles = scaled @ (
        eigenvectors[:, eigenvalues > 1e-12 * eigenvalues[-1]][:, ::-1] / unit
    )
    return rotated


def label_distinct_points(points: Doubles) -> Indices:
    """Return [point] an ID that is equal for equal points."""
    rows = np.ascontiguousarray(points + 0.0)  # adding 0 turns -0 into 0
    return np.unique(rows.view(f"V{rows[0].nbytes}")[:, 0], return_inverse=True)[1]


def iter_squared_distances(queries: Doubles, points: Doubles) -> Iterator[Doubles]:
    """Yield [query, point] squared Euclidean distances in chunks of queries, reusing one buffer."""
    left = np.column_stack([-2 * queries, (queries**2).sum(axis=1), np.ones(len(queries))])
    right = np.vstack([points.T, np.ones(len(points)), (points**2).sum(axis=1)])
    chunk_size = max(_CHUNK_ENTRIES // len(points), min(len(right), 128), 8)
    buffer = np.empty((min(chunk_size, len(left)), len(points)))
    for start in range(0, len(left), chunk_size):
        block = left[start : start + chunk_size]
        yield np.matmul(block, right, out=buffer[: len(block)])
