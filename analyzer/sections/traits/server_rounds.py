"""The logged messages, grouped into the server's input, history and reply in each round.

Only fingerprints are read, so payloads may be large or absent from the log.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from fedgap.analyzer.io.logs import CellLog
from fedgap.analyzer.sections.traits.claims import uses_codec_keys
from fedgap.protocol import keys
from fedgap.protocol.arrays import Array, Doubles, Indices, Keys, Mask
from fedgap.protocol.errors import DamageError
from fedgap.protocol.log import block_checksums
from fedgap.protocol.log.block_tables import open_parquet
from fedgap.protocol.rounds.blocks import Block
from fedgap.protocol.rounds.messages import BROADCAST

_COLUMNS = ["dataset", "run", "round", "direction", "client", "fingerprint", "probability"]


class ServerRounds(NamedTuple):
    """Arrays with one entry per round of each federation. A digest represents a tuple of messages."""

    dataset: Indices
    run: Indices
    round_number: Indices
    received: Keys  # v_t, its senders, and the part of the preamble that affects its decoding
    last_reply: Keys  # u_{t-1}
    history: Keys  # all v and u before this round
    reply: Keys  # u_t
    probability: Doubles  # of u_t, or NaN
    is_personalized: Mask  # clients were sent different messages
    is_independent: Mask  # no other marked entry of its round has the same server RNG keys


class EvidenceMessage(NamedTuple):
    """A logged message, as evidence."""

    dataset: int
    run: int
    round: int
    direction: str
    client: int | None  # None for a broadcast
    fingerprint: str
    probability: float | None


def read_server_rounds(log: CellLog, max_messages: float) -> tuple[ServerRounds, int]:
    """Return the rounds of about the first `max_messages` messages, and the actual count."""
    parts, message_count = [], 0
    for block, block_directory in log.blocks.items():
        try:
            rows = _read_message_rows(block_directory, max_messages - message_count)
            parts.append(_build_server_rounds(log, block, rows))
        except (OSError, pa.ArrowException, LookupError, ValueError) as error:
            block_checksums.verify_checksums(
                block_directory, log.full_config, block, (block_checksums.MESSAGES_FILE,)
            )
            raise DamageError(
                f"{block_directory / block_checksums.MESSAGES_FILE} is not a table of messages."
            ) from error
        if (message_count := message_count + len(rows["round"])) >= max_messages:
            break
    return ServerRounds(*map(np.concatenate, zip(*parts, strict=True))), message_count


def read_evidence_messages(
    log: CellLog, rounds: ServerRounds, index: int
) -> Iterator[EvidenceMessage]:
    """Yield the first downlink message of round `index`, and the first that differs from it.

    The file's checksum is verified first, so that corruption is not reported as a refuted trait.
    """
    dataset, run, round_number = (int(column[index]) for column in rounds[:3])
    block, block_directory = next(item for item in log.blocks.items() if dataset < item[0].stop)
    block_checksums.verify_checksums(
        block_directory, log.full_config, block, (block_checksums.MESSAGES_FILE,)
    )
    rows = _read_message_rows(block_directory, np.inf)
    is_in_round = (
        (rows["dataset"] == dataset) & (rows["run"] == run) & (rows["round"] == round_number)
    )
    downlink_rows = np.flatnonzero(is_in_round & rows["down"])
    for row in [
        downlink_rows[0],
        *downlink_rows[rows["fingerprint"][downlink_rows] != rows["fingerprint"][downlink_rows[0]]][
            :1
        ],
    ]:
        client, probability = int(rows["client"][row]), float(rows["probability"][row])
        recipient, fingerprint = (
            None if client == BROADCAST else client,
            f"{rows['fingerprint'][row]:016x}",
        )
        logged_probability = None if np.isnan(probability) else probability
        yield EvidenceMessage(
            dataset, run, round_number, "down", recipient, fingerprint, logged_probability
        )


def _read_message_rows(block_directory: Path, max_messages: float) -> dict[str, Array]:
    """Read complete row groups, each of which holds complete rounds of one direction."""
    with open_parquet(
        block_directory / block_checksums.MESSAGES_FILE, read_dictionary=["direction"]
    ) as file:
        sizes = [file.metadata.row_group(index).num_rows for index in range(file.num_row_groups)]
        group_count = min(int(np.searchsorted(np.cumsum(sizes), max_messages)) + 2, len(sizes))
        table = file.read_row_groups(range(group_count), _COLUMNS, use_threads=False)
    is_downlink = [
        np.equal(chunk.dictionary.to_pylist(), "down")[chunk.indices.to_numpy()]
        for chunk in table["direction"].chunks
    ]
    columns = {name: table[name].to_numpy() for name in _COLUMNS if name != "direction"}
    client = np.nan_to_num(columns["client"], nan=BROADCAST).astype(np.int64)
    return columns | {"down": np.concatenate(is_downlink), "client": client}


def _build_server_rounds(log: CellLog, block: Block, rows: dict[str, Array]) -> ServerRounds:
    preamble, is_downlink = log.full_config.preamble, rows["down"]
    shape = (int(rows["round"][is_downlink].max(initial=0)), block.federation_count)
    # The rows may end with an uplink that has no reply.
    started_round_count = min(shape[0] + 1, preamble.rounds)
    federation = (rows["dataset"].astype(np.int64) - block.start) * block.runs + rows["run"]
    flat_indices = np.ravel_multi_index(
        (rows["round"] - 1, federation), (started_round_count, shape[1])
    )

    def reduce_by_round(operation: np.ufunc, initial: Any, mask: Mask, values: Array) -> Array:
        result = np.full(started_round_count * shape[1], initial, values.dtype)
        operation.at(result, flat_indices[mask], values[mask])
        return result.reshape(-1, shape[1])[: shape[0]]

    fingerprints = rows["fingerprint"]
    client_fingerprints = keys.fold_in(fingerprints, rows["client"])
    received, reply = (
        reduce_by_round(np.add, 0, mask, client_fingerprints)
        for mask in (~is_downlink, is_downlink)
    )
    is_personalized = reduce_by_round(np.maximum, 0, is_downlink, fingerprints) != reduce_by_round(
        np.minimum, 2**64 - 1, is_downlink, fingerprints
    )
    probability = reduce_by_round(np.multiply, 1, is_downlink, rows["probability"])

    context = keys.fold_in(
        preamble.get_sample_sizes(block), np.arange(preamble.clients)[:, None]
    ).sum(axis=0)
    received = keys.fold_in(
        received, context, preamble.derive_keys("up", block) * np.uint64(uses_codec_keys(preamble))
    )
    round_numbers = np.arange(1, shape[0] + 1)[:, None]
    last_reply, history = np.zeros((2, *shape), np.uint64)
    last_reply[1:] = reply[:-1]
    history[1:] = np.cumsum(keys.fold_in(received, reply, round_numbers), axis=0)[:-1]
    is_independent = (
        block.dataset_indices == block.get_evaluation_groups(preamble.shared_by)[0]
        if preamble.shared_by
        else True
    )
    columns = (
        block.dataset_indices,
        block.run_indices,
        round_numbers,
        received,
        last_reply,
        history,
        reply,
        probability,
    )
    return ServerRounds(
        *(
            np.broadcast_to(column, shape).reshape(-1)
            for column in (*columns, is_personalized, is_independent)
        )
    )
