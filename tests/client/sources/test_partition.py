import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedgap.client.sources.partition import PartitionConfig, partition_test_rows
from fedgap.protocol.errors import InputError

UNEQUAL = {"partition": "dirichlet", "balanced": False}
PARTITION_OPTIONS = [
    UNEQUAL,
    *({"partition": name} for name in ("iid", "dirichlet", "quantity", "shards")),
]


def partition_labels(labels, client_count, seed=0, groups=None, **options):
    config = PartitionConfig(**options)
    return [
        *config.partition_rows(
            labels, labels.max() + 1, len(labels), client_count, seed, groups
        ).values()
    ]


@given(
    st.sampled_from(PARTITION_OPTIONS), st.integers(1, 50), st.floats(1e-4, 100), st.integers(0, 9)
)
def test_each_row_is_assigned_once_and_each_client_has_two(options, clients, concentration, seed):
    partitions = partition_labels(
        np.arange(100) % 7, clients, seed, concentration=concentration, **options
    )
    assert sorted(np.concatenate(partitions)) == list(range(100))
    has_equal_sizes = PartitionConfig(**options).has_equal_sizes
    assert min(map(len, partitions)) >= (100 // clients if has_equal_sizes else 2)


def test_a_low_concentration_skews_the_labels():
    labels = np.arange(1000) % 10
    skewed, even = (
        np.mean([np.bincount(labels[client_rows]).max() for client_rows in partitions])
        for partitions in (
            partition_labels(labels, 10, partition="dirichlet", concentration=0.05),
            partition_labels(labels, 10),
        )
    )
    assert even < 20 < 50 < skewed


def test_label_fractions_have_dirichlet_variance():
    labels, client_count, concentration = np.arange(200_000) % 200, 10, 0.5
    partitions = partition_labels(labels, client_count, concentration=concentration, **UNEQUAL)
    fractions = (
        np.array([np.bincount(labels[client_rows], minlength=200) for client_rows in partitions])
        / 1000
    )
    variances = fractions.var(axis=0)
    expected = 0.1 * 0.9 / (client_count * concentration + 1)
    assert abs(variances.mean() - expected) < 4 * variances.std() / np.sqrt(200)


def test_shards_limit_the_labels_and_quantity_only_the_sizes():
    labels = np.arange(20_000) % 10
    assert (
        max(
            len(set(labels[client_rows]))
            for client_rows in partition_labels(labels, 20, partition="shards")
        )
        == 2
    )
    partitions = partition_labels(labels, 10, partition="quantity")
    assert max(map(len, partitions)) > 5 * min(map(len, partitions))
    for client_rows in partitions:
        assert (
            np.abs(np.bincount(labels[client_rows], minlength=10) - len(client_rows) / 10).max()
            < 4 * np.sqrt(0.09 * len(client_rows)) + 1
        )


@pytest.mark.parametrize("options", PARTITION_OPTIONS)
def test_group_is_assigned_to_one_client(options):
    groups = np.arange(300) // 3
    assert all(
        len(client_rows) == 3 * len(set(groups[client_rows]))
        for client_rows in partition_labels(groups % 4, 5, 0, groups, **options)
    )


@given(st.integers(1, 40), st.integers(1, 300), st.integers(0, 9))
def test_test_rows_follow_the_training_labels(clients, count, seed):
    labels, test_labels = np.arange(500) % 5, np.arange(count) % 5
    train_labels = [
        labels[client_rows] for client_rows in partition_labels(labels, clients, seed, **UNEQUAL)
    ]
    test_partitions = partition_test_rows(test_labels, train_labels, seed)
    assert sorted(np.concatenate(test_partitions)) == list(range(count))
    for client_rows, rows in zip(train_labels, test_partitions, strict=True):
        expected_counts = (
            np.bincount(client_rows, minlength=5) * np.bincount(test_labels, minlength=5) / 100
        )
        assert np.abs(np.bincount(test_labels[rows], minlength=5) - expected_counts).max() < 1


@pytest.mark.parametrize(
    ("result", "message"),
    [
        ("[[0, 1], [1, 2]]", "row 1 more than once"),
        ("[[0, 1], [2, 9]]", "client 1 must get a list of rows"),
        ("[[0, 1], []]", "client 1 must get a list of rows"),
        ("[0, 1, 0]", "the clients of 3 rows, not of 6"),
        ("None", "fails: TypeError"),
    ],
)
def test_invalid_custom_partition_is_rejected(result, message):
    from fedgap.protocol.config.objects import register_object

    name = register_object("partition", eval(f"lambda targets, clients, generator: {result}", {}))
    with pytest.raises(InputError, match=message):
        partition_labels(np.arange(6) % 2, 2, partition=name)


def test_digits_accepts_quantity_partition(analyze_study):
    settings = {
        "rounds": 1,
        "replicates.datasets": 4,
        "data.partition": "quantity",
        "data.samples": 5,
    }
    assert analyze_study("digits", settings)["cells"][0]["mean"]["test_risk"]["value"] > 0
