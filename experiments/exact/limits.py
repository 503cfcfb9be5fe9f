"""Size limits of enumeration, checked before any large allocation."""

import math
from decimal import Decimal

from fedgap.client.sources.synthetic.finite import FiniteDataSpec
from fedgap.experiments.exact.datasets import count_types
from fedgap.protocol.config.cell import ResolvedConfig
from fedgap.protocol.errors import InputError

MAX_TABLE_ENTRIES = 20_000_000  # of any one table; about ten such tables are in memory at a time
MAX_OPERATIONS = 3 * 10**10  # multiply-adds


def check_system_size(cell: ResolvedConfig, source: FiniteDataSpec) -> None:
    """Raise `InputError`, with the size, if enumeration would exceed the memory or time limit."""
    preamble, (regime_count, _, point_count) = cell.preamble, source.probabilities.shape
    support_sizes = source.probabilities.any(axis=0).sum(axis=1).tolist()
    client_type_counts = [*map(count_types, preamble.samples, support_sizes, strict=True)]
    type_count, model_count, client_count = (
        math.prod(client_type_counts),
        preamble.layout.choices,
        preamble.clients,
    )
    state_count = model_count if preamble.uplink else 1
    vote_combinations = model_count**client_count if preamble.uplink else 1
    max_table_rows = math.prod(max(count, state_count) for count in client_type_counts)
    entry_count = max(
        max_table_rows * model_count,
        max_table_rows // client_type_counts[0] * state_count**2 // 4,
        vote_combinations * max(model_count, client_count),
        sum(client_type_counts) * max(point_count, (state_count + 1) * model_count, regime_count),
    )
    pass_count = min(preamble.rounds, model_count * (4 + preamble.rounds.bit_length()))
    schedule_count = (
        math.comb(client_count, preamble.participants) if entry_count <= MAX_TABLE_ENTRIES else 1
    )
    operation_count = type_count * (
        state_count**2 * pass_count + 20 * client_count * model_count * (state_count + regime_count)
    )
    operation_count += 20 * schedule_count * vote_combinations * (model_count + client_count)
    for size, limit, template in (
        (entry_count, MAX_TABLE_ENTRIES, "a table of {} entries"),
        (operation_count, MAX_OPERATIONS, "{} steps"),
    ):
        if size > limit:
            raise InputError(
                f"exact: this system has {_format_count(type_count)} types of dataset and "
                f"{_format_count(vote_combinations)} combinations of votes. That takes "
                f"{template.format(_format_count(size))}, past the limit of "
                f"{_format_count(limit)}. Use fewer clients, data.samples, points or models, "
                "or estimate the terms with `fedgap run`."
            )


def _format_count(count: int) -> str:
    """Format an integer of any size, in scientific notation from 10^7."""
    if count < 10**7:
        return f"{count:,}"
    exponent = int(math.log10(count))
    return f"{Decimal(count // 10 ** (exponent - 3)).scaleb(exponent - 3):.1e}".replace("+", "")
