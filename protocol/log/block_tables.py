"""Converts between a block's Parquet tables and NumPy arrays."""

from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from fedgap.protocol.arrays import Array, Indices, Keys, Mask
from fedgap.protocol.config.preamble import Direction
from fedgap.protocol.errors import wrap_parse_errors
from fedgap.protocol.log.row_tables import MODEL_KINDS, RECORDS, SCORES, Columns, RowScoreKey
from fedgap.protocol.paths import format_literal_path
from fedgap.protocol.rounds.blocks import Block
from fedgap.protocol.rounds.ledger import Ledger
from fedgap.protocol.rounds.messages import BROADCAST, Messages, RiskKey

DIRECTIONS: tuple[Direction, Direction] = ("up", "down")
# The column of the reports table with the joint digest of the clients that are not scored.
UNSCORED_TRANSCRIPT_COLUMN = "others_transcript"
_DICTIONARY_COLUMNS = [
    "dataset",
    "run",
    "round",
    "client",
    "bits",
    "direction",
    "sample",
    "metric",
    "first",
    "member",
    "label",
]


class LoggedMessages(NamedTuple):
    """One round's messages in one direction, as read from the log."""

    round_number: int
    direction: Direction
    messages: Messages  # a payload that was not stored reads as zeros
    fingerprints: Keys  # [message]
    has_payload: Mask  # [message]


def open_table_writer(path: Path, schema: pa.Schema) -> pq.ParquetWriter:
    """Open a Parquet writer. Compression is off, because quantized payloads do not compress."""
    return pq.ParquetWriter(
        format_literal_path(path),
        schema,
        compression="none",
        use_dictionary=_DICTIONARY_COLUMNS,
        write_statistics=False,
        store_schema=False,
        write_batch_size=1 << 14,
    )


def write_table(path: Path, table: pa.Table) -> None:
    """Write `table` to `path` as one row group."""
    with open_table_writer(path, table.schema) as writer:
        writer.write_table(table, row_group_size=max(len(table), 1))


def open_parquet(path: Path, **options: Any) -> pq.ParquetFile:
    """Open the local file `path`. `options` are those of `pq.ParquetFile`."""
    return pq.ParquetFile(format_literal_path(path), **options)


def read_table(path: Path, columns: list[str] | None = None) -> pa.Table:
    """Read `columns`, or all, from `path`. Raise DamageError if the file cannot be parsed."""
    with wrap_parse_errors(path), open_parquet(path) as file:
        return file.read(columns, use_threads=False)


def build_message_table(
    block: Block,
    round_number: int,
    direction: Direction,
    messages: Messages,
    payload_limit: int | None,
) -> pa.Table:
    """Return the rows of `messages` for the messages table.

    Only the study's first `payload_limit` federations keep their payloads, or all if it is None.
    """
    message_count, federations = len(messages), messages.federations
    buffers = [None, pa.py_buffer(messages.offsets), pa.py_buffer(messages.payloads)]
    if payload_limit is not None:
        has_payload = block.start * block.runs + federations < payload_limit
        buffers[0] = pa.py_buffer(np.packbits(has_payload, bitorder="little"))
    probabilities = messages.probabilities
    return pa.table(
        _build_key_columns(block, messages.clients, federations)
        | {
            "round": np.full(message_count, round_number, np.int32),
            "direction": _encode_labels(
                np.full(message_count, DIRECTIONS.index(direction)), DIRECTIONS
            ),
            "bits": messages.bits,
            "payload": pa.Array.from_buffers(pa.large_binary(), message_count, buffers),
            "fingerprint": messages.fingerprints,
            "probability": pa.nulls(message_count, pa.float64())
            if probabilities is None
            else probabilities,
        }
    )


def read_messages(path: Path, block: Block) -> Iterator[LoggedMessages]:
    """Yield a block's messages in file order, one round and direction at a time."""
    with open_parquet(path, read_dictionary=["direction"], binary_type=pa.large_binary()) as file:
        for group in range(file.num_row_groups):
            table = file.read_row_group(group, use_threads=False)
            if not len(table):
                continue
            is_uplink = np.equal(table["direction"].to_numpy(), "up")
            sequence_numbers = 2 * table["round"].to_numpy() - is_uplink
            boundaries = [0, *(np.flatnonzero(np.diff(sequence_numbers)) + 1), len(table)]
            for start, stop in pairwise(boundaries):
                yield _parse_message_rows(table.slice(start, stop - start), block)


def build_ledger_table(ledger: Ledger) -> pa.Table:
    """Return the ledger table. A null client denotes all clients that are not scored."""
    direction, round_indices, client_indices = np.indices(ledger.bits.shape, np.int32).reshape(
        3, -1
    )
    clients = ledger.clients.astype(np.int32)[client_indices]
    return pa.table(
        {
            "direction": _encode_labels(direction, DIRECTIONS),
            "round": round_indices + 1,
            "client": pa.array(clients, mask=clients == BROADCAST),
            "messages": ledger.messages.reshape(-1),
            "bits": ledger.bits.reshape(-1),
        }
    )


def build_client_table(block: Block, columns: Mapping[str, Array], client_ids: Indices) -> pa.Table:
    """Return a table with one row per client and federation.

    Args:
        block: The block of the federations.
        columns: Arrays [client, federation] or [client, federation, value].
        client_ids: [client] Its index, or BROADCAST for a row that applies to all clients.
    """
    clients, federations = np.indices(next(iter(columns.values())).shape[:2]).reshape(2, -1)
    rows = _build_key_columns(block, client_ids[clients], federations)
    for name, values in columns.items():
        flat = np.ascontiguousarray(values).reshape(-1)
        rows[name] = (
            _build_list_array(flat, np.full(len(clients), values.shape[2]))
            if values.ndim > 2
            else flat
        )
    return pa.table(rows)


def read_client_table(path: Path, block: Block) -> dict[str, Array]:
    """Return the `columns` that `build_client_table` was given."""
    table = read_table(path).drop_columns(["dataset", "run", "client"])
    shape = (len(table) // block.federation_count, block.federation_count)
    return {
        name: _flatten_list_column(column).reshape(*shape, -1)
        if pa.types.is_list(column.type)
        else column.to_numpy().reshape(shape)
        for name, column in zip(table.column_names, table.columns, strict=True)
    }


def build_risk_table(
    block: Block,
    risks: Mapping[RiskKey, Array],
    group_sizes: Mapping[int, int],
    client_ids: Indices,
) -> pa.Table:
    """Return the risks table, with one row per key, client and federation.

    A row has that model's risks on the datasets from `first` on. `group_sizes` maps a round to the
    size of its evaluation groups.
    """
    client_count = len(next(iter(risks.values())))
    key_indices, clients, federations = np.indices(
        (len(risks), client_count, block.federation_count)
    ).reshape(3, -1)
    group_starts, sizes = np.stack(
        [block.get_evaluation_groups(group_sizes[key.round]) for key in risks], axis=1
    )
    values = np.concatenate([matrix.reshape(-1) for matrix in risks.values()], dtype=np.float32)
    rounds, samples, metrics = zip(*risks, strict=True)
    return pa.table(
        _build_key_columns(block, client_ids[clients], federations)
        | {
            "round": np.array(rounds, np.int32)[key_indices],
            "sample": _encode_labels(key_indices, samples),
            "metric": _encode_labels(key_indices, metrics),
            "first": group_starts[key_indices, federations].astype(np.int32),
            "risks": _build_list_array(values, sizes[key_indices, federations]),
        }
    )


def read_risks(path: Path, block: Block, client_count: int) -> dict[RiskKey, Array]:
    """Return the `risks` that `build_risk_table` was given."""
    with wrap_parse_errors(path), open_parquet(path, read_dictionary=["sample", "metric"]) as file:
        table = file.read([*RiskKey._fields, "risks"], use_threads=False)
    rows_per_key, risks = client_count * block.federation_count, {}
    for start in range(0, len(table), rows_per_key):
        key = RiskKey(*(table[field][start].as_py() for field in RiskKey._fields))
        risks[key] = _flatten_list_column(table["risks"].slice(start, rows_per_key)).reshape(
            client_count, -1
        )
    return risks


def build_score_table(
    block: Block, tables: Mapping[str, Columns], row_counts: Sequence[int]
) -> pa.Table:
    """Return the scores table: one row per record. `row_counts` is [member] its scored rows."""
    records = tables[RECORDS]
    sizes = np.array(row_counts)[records["member"]]
    order = np.lexsort(
        [records[name] for name in ("client", "federation", "member", "model", "round")]
    )
    table = pa.table(
        _build_key_columns(block, records["client"], records["federation"])
        | {name: records[name].astype(np.int32) for name in ("member", "round")}
        | {"model": _encode_labels(records["model"], MODEL_KINDS)}
        | {name: _build_list_array(values, sizes) for name, values in tables[SCORES].items()}
    )
    return table.take(order)


def read_scores(
    path: Path, row_counts: Sequence[int]
) -> Iterator[tuple[RowScoreKey, int, Indices, Columns]]:
    """Yield each key and member, with its datasets [record] and its scores [record, row]."""
    with wrap_parse_errors(path), open_parquet(path, read_dictionary=["model"]) as file:
        table = file.read(use_threads=False).combine_chunks()
    rounds, members, datasets = (table[name].to_numpy() for name in ("round", "member", "dataset"))
    models = table["model"].to_numpy()
    scores = {
        name: _flatten_list_column(table[name]) for name in ("trained", "loss", "margin", "wrong")
    }
    changes = np.diff(rounds) | np.diff(members) | (models[1:] != models[:-1])
    offsets = np.append(0, np.cumsum(np.array(row_counts)[members]))
    for start, stop in pairwise([0, *np.flatnonzero(changes) + 1, len(table)]):
        span = slice(offsets[start], offsets[stop])
        values = {name: column[span].reshape(stop - start, -1) for name, column in scores.items()}
        yield (
            RowScoreKey(int(rounds[start]), models[start]),
            int(members[start]),
            datasets[start:stop],
            values,
        )


def build_example_table(metadata: Columns, row_counts: Sequence[int]) -> pa.Table:
    """Return one row per scored example, dropping the copies that several batches reported."""
    order = np.argsort(metadata["member"], kind="stable")
    members = metadata["member"][order]
    is_first_copy = (
        np.arange(len(order)) - members.searchsorted(members) < np.array(row_counts)[members]
    )
    return pa.table({name: values[order[is_first_copy]] for name, values in metadata.items()})


def _build_key_columns(block: Block, clients: Indices, federations: Indices) -> dict[str, Any]:
    dataset, run = np.divmod(federations.astype(np.int32), np.int32(block.runs))
    client = pa.array(clients.astype(np.int32), mask=clients == BROADCAST)
    return {"dataset": dataset + np.int32(block.start), "run": run, "client": client}


def _encode_labels(indices: Array, labels: tuple[str, ...]) -> pa.Array:
    dictionary, codes = _build_dictionary(labels)
    return pa.DictionaryArray.from_arrays(codes[indices], dictionary, safe=False)


@lru_cache(16)
def _build_dictionary(labels: tuple[str, ...]) -> tuple[pa.Array, Array]:
    dictionary, codes = np.unique(labels, return_inverse=True)
    return pa.array(dictionary.tolist()), codes.astype(np.int8)


def _build_list_array(values: Array, sizes: Array) -> pa.Array:
    list_type = pa.large_list(
        pa.field("element", pa.from_numpy_dtype(values.dtype), nullable=False)
    )
    return pa.LargeListArray.from_arrays(np.concatenate([[0], np.cumsum(sizes)]), values, list_type)


def _flatten_list_column(column: pa.ChunkedArray) -> Array:
    return np.concatenate(
        [chunk.flatten().to_numpy(zero_copy_only=False) for chunk in column.chunks]
    )


def _parse_message_rows(rows: pa.Table, block: Block) -> LoggedMessages:
    columns = {name: rows[name].combine_chunks() for name in rows.column_names}
    bits, payload = columns["bits"].to_numpy(), columns["payload"].cast(pa.large_binary())
    has_payload = payload.is_valid().to_numpy(zero_copy_only=False)
    _, offsets, content = payload.buffers()
    start, stop = np.frombuffer(offsets, np.int64)[[payload.offset, payload.offset + len(payload)]]
    payloads = np.frombuffer(content or b"", np.uint8)[start:stop]
    if not has_payload.all():
        sizes = (bits + 7) // 8
        payloads, stored = np.zeros(sizes.sum(), np.uint8), payloads
        if has_payload.any():
            payloads[np.repeat(has_payload, sizes)] = stored
    dataset = columns["dataset"].to_numpy().astype(np.int64)
    messages = Messages(
        columns["client"].fill_null(BROADCAST).to_numpy().astype(np.int64),
        (dataset - block.start) * block.runs + columns["run"].to_numpy(),
        bits,
        payloads,
        None if columns["probability"].null_count else columns["probability"].to_numpy(),
    )
    round_number, direction = columns["round"][0].as_py(), columns["direction"][0].as_py()
    return LoggedMessages(
        round_number, direction, messages, columns["fingerprint"].to_numpy(), has_payload
    )
