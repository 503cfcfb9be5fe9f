"""The server side of an app's channel: encodes messages, decodes replies and logs both."""

import json
import warnings
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from flwr.app import Error, Message, Metadata, RecordDict

from fedgap.protocol.arrays import Array
from fedgap.protocol.errors import BudgetError, InputError
from fedgap.protocol.log.app_log import (
    INEXACT_PREFIX,
    MAX_LISTED_NAMES,
    QUANTIZED_COUNT,
    AppLogEntry,
    AppManifest,
    describe_inexact_tensors,
)
from fedgap.protocol.tensor_payloads import envelopes
from fedgap.protocol.tensor_payloads.envelopes import AppCodecConfig, Envelope
from fedgap.protocol.tensor_payloads.node_names import NodeNameTracker, describe_duplicates
from fedgap.protocol.tensor_payloads.payloads import PayloadCoder, apply_client_delta
from fedgap.protocol.tensor_payloads.tensors import get_tensor_key
from fedgap.protocol.tensor_payloads.uplink_noise import find_excess_noise, is_update
from fedgap.server.flower.budget_grid.log_writer import AppLogWriter
from fedgap.server.flower.budget_grid.metadata_checks import (
    extract_scalars,
    reject_model_in_metadata,
)
from fedgap.server.flower.budget_grid.model_copies import ClientModelCopy, ModelCopyStore
from fedgap.server.flower.budget_grid.model_tracking import ModelSnapshot, ModelTracker

_MISSING_MOD_HINT = "Is fedgap's budget_mod the first of the ClientApp's mods?"
_INITIAL_MODEL_HINT = (
    "The first model came from a client, quantized: give the strategy initial_parameters."
)
_LOW_BUDGET_HINT = (
    "To avoid this, raise the downlink's budget, or have clients build their own constants."
)


@dataclass
class _NodeState:
    client: int
    confirmed_copy: ClientModelCopy | None = None  # as of its last reply
    unconfirmed_copy: ClientModelCopy | None = (
        None  # from its last unanswered message; it may hold this
    )
    has_replied: bool = False
    message_counts: Counter[tuple[int, str]] = field(default_factory=Counter)  # by round and type


class OutgoingMessage(NamedTuple):
    """A snapshot of an app's message at the time that the app sent it."""

    metadata: Metadata
    model: ModelSnapshot
    metadata_records: dict[str, Any]
    round_number: int
    seed_label: str  # see `AppCodecConfig.build_downlink_coder`


class PendingMessage(NamedTuple):
    """A message that awaits its reply."""

    outgoing: OutgoingMessage
    codec_config: AppCodecConfig
    copy: ClientModelCopy
    degraded_tensors: list[str]
    entry: AppLogEntry
    retry_count: int
    uplink_seed_label: str


class _EncodedModel(NamedTuple):
    """A payload, shared by the nodes that hold the same model copy."""

    model: ModelSnapshot
    key: tuple[int, str]  # (ID of the base copy, seed label)
    payload: bytes
    copy: ClientModelCopy  # what the client will hold
    degraded_tensors: list[str]  # see `PayloadCoder`


class AppChannel:
    """Encodes the model minus a client's copy on the downlink, and decodes its delta on the uplink.

    The delta is added to the model that the app sent, not to the client's copy, so the downlink's
    error never enters the server's model.
    """

    def __init__(self, output_directory: Path, manifest: AppManifest, store_payloads: bool) -> None:
        self.log = AppLogWriter(output_directory, manifest, store_payloads)
        self._manifest, self._copies, self._models = (
            manifest,
            ModelCopyStore(output_directory),
            ModelTracker(),
        )
        self._nodes: dict[int, _NodeState] = {}
        self._message_count, self._names = 0, NodeNameTracker()
        self._updates: list[AppLogEntry] = []  # the training replies whose noise is not yet checked
        self._last_encoded: _EncodedModel | None = None
        self._max_model_size = 0  # values in the largest model so far
        self._quantized_initial_tensors: list[
            str
        ] = []  # tensors of a first model that the uplink quantized
        self._warned_topics: set[str] = set()

    def prepare_messages(
        self, messages: list[Message], round_number: int
    ) -> list[tuple[int, OutgoingMessage]]:
        """Return (index, snapshot) pairs, ordered so that messages with one payload are adjacent."""
        outgoing, sort_keys = [], []
        models: dict[int, tuple[int, ModelSnapshot]] = {}
        for message in messages:
            message_type, node = message.metadata.message_type, self._get_node(message.metadata)
            self._check_noise(round_number, message_type)
            model = self._models.get_snapshot(message.content, (round_number, message_type))
            node.message_counts[round_number, message_type] += 1
            seed_label = (
                f"{round_number}/{message_type}/{node.message_counts[round_number, message_type]}"
            )
            metadata_records = envelopes.get_metadata_records(message.content)
            outgoing.append(
                OutgoingMessage(message.metadata, model, metadata_records, round_number, seed_label)
            )
            rank, _ = models.setdefault(id(model), (len(models), model))
            sort_keys.append((rank, _get_copy_id(node.confirmed_copy)))
        return sorted(enumerate(outgoing), key=lambda pair: sort_keys[pair[0]])

    def encode_message(
        self, outgoing: OutgoingMessage, retry_count: int = 0
    ) -> tuple[RecordDict, PendingMessage]:
        """Encode and log a message. Return its content and state. A second retry uses no base."""
        metadata, model, metadata_records, round_number, seed_label = outgoing
        link_settings = self._manifest.model_dump(include={"seed", "uplink", "downlink"})
        codec_config = AppCodecConfig(
            software=envelopes.get_software_version(), layout=model.layout, **link_settings
        )
        node, coder = self._get_node(metadata), codec_config.build_downlink_coder(seed_label)
        base = node.confirmed_copy if coder.specs and retry_count < 2 else None
        key, encoded = (_get_copy_id(base), seed_label), self._last_encoded
        if encoded is None or encoded.model is not model or encoded.key != key:
            payload = coder.encode(model.tensors, base or {}, model.constants)
            decoded = coder.decode(payload, base or {})
            copy = self._copies.store_copy(
                coder.specs, decoded, model.tensors, json.dumps(model.layout)
            )
            encoded = self._last_encoded = _EncodedModel(
                model, key, payload, copy, coder.degraded_tensors
            )

        header = {"base": _get_copy_id(base), "copy": encoded.copy.copy_id, "occasion": seed_label}
        if base is None or base.layout != encoded.copy.layout:
            header["terms"] = codec_config.model_dump(exclude_defaults=True)
        uplink_seed_label = seed_label
        if (
            self.log.client_names[node.client] in self._names.duplicates
        ):  # equal seeds correlate the noise
            header["uplink_occasion"] = uplink_seed_label = f"{seed_label}/{node.client}"
        content = Envelope(header, encoded.payload, metadata_records).to_record_dict()
        sizes = coder.parameter_count, envelopes.count_metadata_bits(content)
        self._message_count += 1
        message_type, message_number = metadata.message_type, self._message_count
        entry = AppLogEntry(
            round_number,
            "down",
            node.client,
            message_number,
            message_type,
            "ok",
            *sizes,
            extract_scalars(metadata_records),
        )
        self._check_metadata(entry, metadata_records)
        self.log.append_entry(entry, encoded.payload)
        return content, PendingMessage(
            outgoing,
            codec_config,
            encoded.copy,
            encoded.degraded_tensors,
            entry,
            retry_count,
            uplink_seed_label,
        )

    def decode_reply(self, pending: PendingMessage, reply: Message) -> RecordDict | Error | None:
        """Decode and log `reply`. Return its content or error, or None if a resend is needed."""
        node = self._get_node(pending.outgoing.metadata)
        entry = pending.entry._replace(direction="up", status="error", parameters=0, numbers={})
        if reply.has_error():
            reason = reply.error.reason or ""
            self.log.append_entry(entry._replace(beside_bits=8 * len(reason.encode())), b"")
            self.mark_unconfirmed(pending)
            return Error(
                reply.error.code, reason if node.has_replied else f"{reason} ({_MISSING_MOD_HINT})"
            )
        if (envelope := Envelope.from_record_dict(reply.content)) is None:
            sender = reply.metadata.src_node_id
            raise InputError(f"Node {sender} replied without a budget. {_MISSING_MOD_HINT}")
        header = envelope.header
        entry = entry._replace(beside_bits=envelopes.count_metadata_bits(reply.content))
        if "refused" in header:
            self.log.append_entry(entry, envelope.payload)
            raise BudgetError(header["refused"])
        if "holds" in header:
            self.log.append_entry(entry._replace(status="lost state"), envelope.payload)
            copies_by_id = {
                _get_copy_id(copy): copy for copy in (node.confirmed_copy, node.unconfirmed_copy)
            }
            node.confirmed_copy, self._last_encoded = copies_by_id.get(header["holds"]), None
            return None

        if pending.copy:
            node.confirmed_copy, node.unconfirmed_copy = pending.copy, None
        node.has_replied, self.log.client_names[node.client] = True, header["name"]
        content, coder = self._decode_content(pending, envelope)
        scalars = (
            extract_scalars(envelope.metadata_records)
            | self._report_inexact_tensors(pending)
            | _count_quantized(coder)
        )
        entry = entry._replace(status="ok", parameters=coder.parameter_count, numbers=scalars)
        self.log.append_entry(entry, envelope.payload)
        self._check_metadata(entry, envelope.metadata_records)
        self._names.add_reply(entry, header["name"], self._message_count)
        if header["name"] in self._names.duplicates:
            self._warn_once("duplicates", describe_duplicates(self._names.duplicates))
        if is_update(entry):
            self._updates.append(entry._replace(bits=8 * len(envelope.payload)))
        return content

    def mark_unconfirmed(self, pending: PendingMessage) -> None:
        """Record that a message got no reply, although the client may have applied it."""
        if pending.copy:
            self._get_node(pending.outgoing.metadata).unconfirmed_copy = pending.copy

    def _decode_content(
        self, pending: PendingMessage, envelope: Envelope
    ) -> tuple[RecordDict, PayloadCoder]:
        """Return a reply's content, and the coder that decoded it."""
        _, model, _, round_number, _ = pending.outgoing
        coder = pending.codec_config.build_uplink_coder(pending.uplink_seed_label, envelope.header)
        layout, copy = envelope.header.get("layout", model.layout), pending.copy
        tensors: Iterable[Array] = coder.decode(envelope.payload, model.tensors)
        if coder.is_lossless and copy.inexact:
            tensors = map(
                partial(apply_client_delta, copy, model.tensors), coder.specs, tensors, strict=True
            )
        content = envelopes.build_record_dict(
            layout, map(envelopes.to_flower_array, tensors), envelope.metadata_records
        )
        is_training_reply = pending.entry.action == "train" and bool(coder.specs)
        self._models.record_reply(
            model, envelopes.get_tensors(content), round_number, is_training_reply
        )
        if pending.entry.kind == "get_parameters":
            self._quantized_initial_tensors = coder.quantized_tensors
        return content, coder

    def _report_inexact_tensors(self, pending: PendingMessage) -> dict[str, float]:
        """Warn about constants and statistics that arrived inexactly, and return their sizes."""
        tensors = pending.outgoing.model.tensors
        constants = filter(
            self._models.is_constant, {*pending.copy.inexact, *self._quantized_initial_tensors}
        )
        names = sorted({*constants, *pending.degraded_tensors} & tensors.keys())[:MAX_LISTED_NAMES]
        if names:
            hint = (
                _INITIAL_MODEL_HINT
                if set(names) & set(self._quantized_initial_tensors)
                else _LOW_BUDGET_HINT
            )
            self._warn_once(
                "inexact", f"{describe_inexact_tensors(map(get_tensor_key, names))} {hint}"
            )
        return {INEXACT_PREFIX + get_tensor_key(name): float(tensors[name].size) for name in names}

    def _check_metadata(self, entry: AppLogEntry, metadata_records: dict[str, Any]) -> None:
        self._max_model_size = max(self._max_model_size, entry.parameters)
        reject_model_in_metadata(self._manifest, entry, metadata_records, self._max_model_size)
        if self._manifest.has_oversized_metadata(entry, self._max_model_size):
            self._warn_once(
                entry.direction,
                f"a message on the {entry.direction}link has {entry.beside_bits:,} bits of metrics "
                "and configs, more than the model's budget. They are counted, but not capped.",
            )

    def _check_noise(self, round_number: int, message_type: str) -> None:
        """Warn about the last updates' noise once a message of another round or type follows them."""
        if self._updates and (round_number, message_type) != (
            self._updates[-1].round,
            self._updates[-1].kind,
        ):
            if noise := find_excess_noise(self._manifest.uplink, self._updates):
                self._warn_once("noise", noise.format_warning())
            self._updates = []

    def _warn_once(self, topic: str, text: str) -> None:
        if topic not in self._warned_topics:
            self._warned_topics.add(topic)
            warnings.warn(f"fedgap: {text}", stacklevel=1)

    def _get_node(self, metadata: Metadata) -> _NodeState:
        if (node_id := metadata.dst_node_id) not in self._nodes:
            self._nodes[node_id] = _NodeState(len(self._nodes))
            self.log.client_names.append(f"node {node_id}")
        return self._nodes[node_id]


def _count_quantized(coder: PayloadCoder) -> dict[str, float]:
    """Return the `QUANTIZED_COUNT` entry of a decoded reply, or {} if it does not apply."""
    names = set(coder.quantized_tensors)
    count = sum(spec.size for spec in coder.specs if spec.name in names)
    return (
        {}
        if coder.is_lossless or count == coder.parameter_count
        else {QUANTIZED_COUNT: float(count)}
    )


def _get_copy_id(copy: ClientModelCopy | None) -> int:
    return 0 if copy is None else copy.copy_id
