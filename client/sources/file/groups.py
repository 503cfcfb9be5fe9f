"""A pool whose rows form indivisible groups, such as a patient's visits."""

from collections.abc import Sequence

import numpy as np

from fedgap.client.sources.base import SampleRequest, SourceConfig
from fedgap.client.sources.pool import RowPool, choose_member_items
from fedgap.protocol.arrays import Indices
from fedgap.protocol.config.cell import Population
from fedgap.protocol.errors import InputError
from fedgap.protocol.rounds.blocks import concatenate_ranges

_GROUP_NOTE = (
    "Each dataset draws whole groups from one table, so the gap is that to a client's new groups. "
    "The results assume that a client's groups are exchangeable."
)


class GroupPool(RowPool):
    """A member samples the number of groups whose expected row count is nearest to its n_k.

    A set's risk is a mean over its rows. With groups of unequal size that is a ratio, for which no
    factor corrects the overlap exactly, so the gap is then measured on disjoint held-out groups.
    """

    def __init__(
        self, pool: RowPool, groups: Indices, names: Sequence[str], config: SourceConfig
    ) -> None:
        row_counts = np.array([*map(len, pool.member_rows)])
        rows, owners = (
            np.concatenate(pool.member_rows),
            np.repeat(np.arange(len(row_counts)), row_counts),
        )
        order = np.lexsort((groups[rows], owners))
        self._sorted_rows = rows[order]
        changes = np.diff(owners, prepend=-1) | np.diff(groups[self._sorted_rows], prepend=-1)
        self._group_starts = np.flatnonzero(changes)  # [group] offset in `_sorted_rows`
        self._group_sizes = np.diff(self._group_starts, append=len(rows))
        units = np.empty_like(pool.units)
        units[self._sorted_rows] = np.repeat(
            pool.units[self._sorted_rows[self._group_starts]], self._group_sizes
        )
        vars(self).update(vars(pool), units=units)
        group_counts = np.bincount(owners[self._group_starts])
        self._member_groups = np.split(
            np.arange(len(self._group_starts)), np.cumsum(group_counts)[:-1]
        )

        exact_counts = (
            np.array(config.resolve_sample_sizes([0] * len(row_counts))) * group_counts / row_counts
        )
        self._train_group_counts = np.maximum(
            group_counts // 2 if config.samples is None else np.rint(exact_counts), 1
        ).astype(int)
        for member in np.flatnonzero(self._train_group_counts >= group_counts)[:1]:
            hint = "samples = 1" if group_counts[member] > 1 else "min_rows = 2"
            raise InputError(
                f"data: client {names[member]} has {group_counts[member]} groups, or distinct rows, so "
                f"training on {self._train_group_counts[member]} leaves nothing to test on. Put, "
                f"say, `{hint}` under [data]."
            )
        notes = [_GROUP_NOTE]
        if recurrence_count := len(self._group_starts) - len(np.unique(groups)):
            notes.append(
                f"A group, or a copy of a row, recurs in another client {recurrence_count:,} times. Clients "
                "draw apart, so those can be on both sides of the split. If they are the same, the "
                "test risks are too low."
            )
        self.population = Population(
            names=tuple(names),
            samples=tuple(
                np.rint(self._train_group_counts * row_counts / group_counts).astype(int).tolist()
            ),
            drawn_share=tuple((self._train_group_counts / group_counts).tolist()),
            rows=tuple(row_counts.tolist()),
            groups=tuple(self._train_group_counts.tolist()),
            held_out=bool(
                (
                    self._group_sizes * np.repeat(group_counts, group_counts)
                    != np.repeat(row_counts, group_counts)
                ).any()
            ),
            notes=tuple(notes),
        )

    def choose_rows(self, request: SampleRequest) -> tuple[Indices, Indices]:
        groups, group_counts = choose_member_items(
            self._member_groups, request, self._train_group_counts[request.members]
        )
        sizes = self._group_sizes[groups]
        rows = self._sorted_rows[
            np.repeat(self._group_starts[groups], sizes) + concatenate_ranges(sizes)
        ]
        return rows, np.add.reduceat(sizes, np.cumsum(group_counts) - group_counts)
