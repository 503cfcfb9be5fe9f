"""The names and keys of row scores: each model's metrics on each scored row of a table.

A *record* is one model's scores on the scored rows of one member of the population, in table order.
The *example metadata* identifies those rows.
"""

from typing import NamedTuple

from fedgap.protocol.arrays import Array

Columns = dict[str, Array]

# A report's tables, with one row per record, per score, and per scored example.
RECORDS, SCORES, EXAMPLE_METADATA = "records", "scores", "facts"

# The client's final model; the model that the server can reconstruct from its last uplink; and, if
# clients are drawn, its final model on the rows of a member that did not participate.
MODEL_KINDS = ("final", "uplink", "left-out")


class RowScoreKey(NamedTuple):
    """Identifies the scores of `model`, one of `MODEL_KINDS`, after `round`."""

    round: int
    model: str
