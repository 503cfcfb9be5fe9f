"""Replay: recomputes the downlinks from the logged uplinks, the preamble and the privacy noise."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from fedgap.analyzer.io.logs import RunLog
from fedgap.experiments.execution.noise_secret import read_noise_secret
from fedgap.experiments.planning import plugins
from fedgap.experiments.planning.plan import Plan, StudyLike, make_plan
from fedgap.protocol.config.preamble import Preamble
from fedgap.protocol.errors import DamageError, InputError
from fedgap.protocol.log.block_checksums import MESSAGES_FILE
from fedgap.protocol.log.block_tables import read_messages
from fedgap.protocol.rounds.blocks import Block
from fedgap.protocol.rounds.messages import Messages
from fedgap.server.block_server import BlockServer
from fedgap.server.transforms.privacy import NoiseSource, create_noise_source


def replay_run(run: RunLog, trusted_study: StudyLike | None = None) -> int:
    """Verify every logged downlink, and return the number of federations with payloads to replay.

    A run directory never determines what is imported. If its server or codec is a plug-in,
    `trusted_study` must name the same module.

    Raises:
        InputError: The run names a plug-in that `trusted_study` does not.
        DamageError: A downlink differs from the recomputed one.
    """
    trusted_plan = make_plan(trusted_study) if trusted_study else None
    noise_secret = read_noise_secret(run.directory, run.manifest)
    replayed_count = 0
    for log in run.cells:
        preamble = log.full_config.preamble
        if not (preamble.uplink and preamble.downlink):
            continue
        names = preamble.server, preamble.uplink.codec, preamble.downlink.codec
        check_trusted_plugins(names, trusted_plan, "Replaying", "with --study")
        noise_source = create_noise_source(log.full_config, noise_secret)
        for block, block_directory in log.blocks.items():
            replayed_count += replay_block(
                preamble, block, block_directory / MESSAGES_FILE, noise_source
            )
    return replayed_count


def check_trusted_plugins(
    names: Iterable[str], trusted_plan: Plan | None, action: str, hint: str
) -> None:
    """Raise `InputError` for any plug-in in `names` whose module `trusted_plan` does not name.

    The message starts with `action` and ends with `hint`, which says how to pass the study.
    """
    allowed = (
        plugins.find_module_names(cell.study for cell in trusted_plan.manifest.cells)
        if trusted_plan
        else set()
    )
    for name in names:
        if ":" in name and name.partition(":")[0] not in allowed:
            raise InputError(
                f"{action} would import {name!r}, which the run directory names. If that is your own "
                f"code, give the study file too, {hint}."
            )


def replay_block(preamble: Preamble, block: Block, path: Path, noise_source: NoiseSource) -> int:
    """Replay the messages file at `path`, and return the number of federations with payloads."""
    server, uplink = BlockServer(preamble, block, noise_source), Messages()
    has_payloads = np.zeros(block.federation_count, bool)
    for logged in read_messages(path, block):
        messages = logged.messages
        if logged.direction == "up":
            uplink = messages
            continue
        if not logged.has_payload.any():
            break
        computed = server.process_uplink(logged.round_number, uplink)
        uplink = Messages()  # stays empty if all clients drop out of the next round
        has_payloads[messages.federations] = logged.has_payload
        matches = len(computed) == len(messages) and computed.fingerprints == messages.fingerprints
        for index in np.flatnonzero(logged.has_payload & ~np.asarray(matches))[:1]:
            federation = messages.federations[index]
            raise DamageError(
                f"{path}: the downlink of dataset {block.dataset_indices[federation]}, run "
                f"{block.run_indices[federation]}, round {logged.round_number} does not follow "
                "from the uplinks."
            )
    return int(has_payloads.sum())
