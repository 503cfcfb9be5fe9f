"""Outcome counts that determine a binary classifier's AUC, sensitivity and specificity."""

import numpy as np

from fedgap.client.runner.client_batch import ClientBatch
from fedgap.client.sources.data import PackedDatasets
from fedgap.client.sources.pool import MIN_SUMMARIZED_ROWS
from fedgap.protocol.arrays import Array, Doubles, Floats, Indices, Mask
from fedgap.protocol.rounds.blocks import concatenate_ranges


def compute_binary_counts(
    client_batch: ClientBatch, parameters: Floats, data: PackedDatasets, dataset_indices: Indices
) -> Doubles:
    """Return [replica, count] the `count_outcomes` of each replica's model on its dataset.

    A dataset with fewer than `MIN_SUMMARIZED_ROWS` rows gets zeros, since its counts would reveal labels.
    """
    chunk_counts = []
    for chunk_data, replicas, chunk_datasets in client_batch.iter_evaluation_chunks(
        data, np.arange(len(dataset_indices)), dataset_indices
    ):
        logits = client_batch.components.model.predict(
            parameters, chunk_data, replicas, chunk_datasets
        )
        scores = logits[:, 0] if logits.shape[1] == 1 else logits[:, 1] - logits[:, 0]
        is_positive = chunk_data.targets[chunk_data.get_row_indices(chunk_datasets)] == 1
        chunk_counts.append(count_outcomes(scores, is_positive, chunk_data.sizes[chunk_datasets]))
    counts: Doubles = np.concatenate(chunk_counts) * (
        data.sizes[dataset_indices, None] >= MIN_SUMMARIZED_ROWS
    )
    return counts


def count_outcomes(scores: Floats, is_positive: Mask, sizes: Indices) -> Doubles:
    """Count the classification outcomes of concatenated datasets.

    Args:
        scores: [row] A score above 0 predicts the positive class.
        is_positive: [row] The true labels.
        sizes: [dataset] Row counts.

    Returns:
        [dataset, 5] Positives, negatives, true positives, true negatives, and correctly ordered
        positive-negative pairs, in which a tie counts as 1/2.
    """
    row_datasets = np.repeat(np.arange(len(sizes)), sizes)

    def sum_by_dataset(values: Array) -> Doubles:
        return np.bincount(row_datasets, values, len(sizes)).astype(np.float64)

    bits = (scores + np.float32(0)).view(np.int32).astype(np.int64)  # Adding 0 turns -0 into 0.
    score_keys = (bits ^ (bits >> 31 & 0x7FFFFFFF)) + 2**31  # Integers that sort like the scores.
    sort_keys = row_datasets << 33 | score_keys << 1
    # The sorted labels, with ties broken in both directions.
    positives_last, positives_first = (
        np.sort(sort_keys + is_positive) & 1,
        1 - (np.sort(sort_keys + ~is_positive) & 1),
    )
    positive_counts = sum_by_dataset(is_positive)
    concordant_pairs = (
        sum_by_dataset(concatenate_ranges(sizes) * (positives_last + positives_first) / 2)
        - positive_counts * (positive_counts - 1) / 2
    )
    correct_counts = (
        sum_by_dataset(is_positive & (scores > 0)),
        sum_by_dataset(~is_positive & (scores <= 0)),
    )
    return np.stack(
        [positive_counts, sizes - positive_counts, *correct_counts, concordant_pairs], axis=1
    )
