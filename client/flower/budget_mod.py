"""The client side of a user's Flower app: a mod that decodes messages and encodes replies."""

import copy
import json
from collections.abc import Callable
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Context, Message

from fedgap.protocol.arrays import Array
from fedgap.protocol.errors import BudgetError, InputError
from fedgap.protocol.tensor_payloads import envelopes
from fedgap.protocol.tensor_payloads.envelopes import AppCodecConfig, Envelope
from fedgap.protocol.tensor_payloads.tensors import check_divergence, is_finite

_MODEL_COPY_KEY, _CODEC_CONFIG_KEY = "fedgap.copy", "fedgap.terms"  # keys of `context.state`


def budget_mod(
    message: Message, context: Context, call_next: Callable[[Message, Context], Message]
) -> Message:
    """Decode the server's message, call the app, and encode its reply within the budget.

    This is the client's counterpart of `BudgetGrid`, and must be the first mod:
    `ClientApp(mods=[budget_mod, ...])`. The node stores its decoded copy of the server's model in
    `context.state`, and the app receives that copy. If a message is based on a copy that the node
    lacks, the reply requests a resend.

    Args:
        message: A message from `BudgetGrid`.
        context: The node's context.
        call_next: The next mod, or the app's handler.

    Returns:
        The encoded reply.

    Raises:
        InputError: The server does not use `BudgetGrid`, or has a different version of fedgap.
        DivergedError: A previously finite tensor of the reply contains NaN or infinity.
    """
    if (envelope := Envelope.from_record_dict(message.content)) is None:
        raise InputError("This message has no budget: wrap the ServerApp's grid in BudgetGrid.")
    stored: Any = context.state.get(_CODEC_CONFIG_KEY, {"number": 0})
    if (base_id := envelope.header.get("base")) and base_id != stored["number"]:
        return Message(Envelope({"holds": stored["number"]}).to_record_dict(), reply_to=message)
    config_values = envelope.header.get("terms") or json.loads(stored["terms"])
    if (
        server_version := config_values.get("software", "an older fedgap")
    ) != envelopes.get_software_version():
        raise InputError(
            f"The server has {server_version}, and this node {envelopes.get_software_version()}."
        )

    codec_config, seed_label = AppCodecConfig(**config_values), envelope.header["occasion"]
    coder, layout = codec_config.build_downlink_coder(seed_label), codec_config.layout
    decoded = coder.decode(
        envelope.payload, _get_numpy_views(context.state[_MODEL_COPY_KEY]) if base_id else {}
    )
    model = ArrayRecord(
        {spec.name: envelopes.to_flower_array(next(decoded)) for spec in coder.specs}
    )
    decoded.close()
    message.content = envelopes.build_record_dict(
        layout, map(copy.copy, model.values()), envelope.metadata_records
    )

    reply = call_next(message, context)
    if reply.has_error():
        return reply
    tensors, received = envelopes.get_tensors(reply.content), _get_numpy_views(model)
    for name, tensor in tensors.items() if received else ():  # a first model may hold anything
        if name not in received or is_finite(received[name]):
            check_divergence("client", name, tensor)
    reply_layout = envelopes.build_layout(reply.content, tensors)
    client_name = str(
        context.node_config.get("partition-id", f"node {message.metadata.dst_node_id}")
    )
    header: dict[str, Any] = {"name": client_name}
    if json.dumps(reply_layout) != json.dumps(layout):  # an order-sensitive comparison
        header["layout"] = reply_layout
    constants = None if message.metadata.message_type == "get_parameters" else ()
    uplink_seed_label = envelope.header.get("uplink_occasion", seed_label)
    try:
        payload = codec_config.build_uplink_coder(uplink_seed_label, header).encode(
            tensors, received, constants
        )
    except BudgetError as error:  # an error reply would let the app continue without training
        return Message(Envelope({"refused": str(error)}).to_record_dict(), reply_to=message)
    reply.content = Envelope(
        header, payload, envelopes.get_metadata_records(reply.content)
    ).to_record_dict()
    if model:
        context.state[_MODEL_COPY_KEY] = model
        copy_id = envelope.header["copy"]
        context.state[_CODEC_CONFIG_KEY] = ConfigRecord(
            {"number": copy_id, "terms": json.dumps(config_values)}
        )
    return reply


def _get_numpy_views(record: Any) -> dict[str, Array]:
    return {name: envelopes.get_numpy_view(name, array) for name, array in record.items()}
