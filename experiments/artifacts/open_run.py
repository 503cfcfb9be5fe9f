"""`fedgap.open`: programmatic access to the models and messages of a run directory."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from os import PathLike
from typing import Any, NamedTuple

import numpy as np

from fedgap.analyzer.io.logs import CellLog, RunLog
from fedgap.analyzer.sections.flower_app.log_reader import is_app_directory
from fedgap.experiments.artifacts.coefficients import ReplicateModel
from fedgap.experiments.artifacts.model import LoggedModel, ModelIdentity
from fedgap.experiments.artifacts.replay import check_trusted_plugins
from fedgap.experiments.planning.plan import Plan, StudyLike, make_plan
from fedgap.protocol.arrays import Floats, Indices
from fedgap.protocol.config.cell import ResolvedConfig
from fedgap.protocol.config.preamble import Direction
from fedgap.protocol.errors import InputError
from fedgap.protocol.log import block_checksums
from fedgap.protocol.log.block_tables import read_messages
from fedgap.protocol.rounds.blocks import Block
from fedgap.protocol.rounds.channel import Channel
from fedgap.protocol.rounds.messages import BROADCAST


class DecodedMessage(NamedTuple):
    """One message, as its receiver decoded it."""

    round: int
    direction: Direction
    client: str | None  # None for a broadcast
    bits: int
    vector: Floats  # [coordinate] in the order of the preamble's layout


class OpenRun:
    """An opened run directory. Only `study` determines what is imported, never the directory.

    Args:
        run_directory: The directory of a study's run.
        study: The user's study, which is required for a custom module or codec.
        settings: The overrides that the run was started with.

    Raises:
        InputError: The directory has no run of a study.
    """

    def __init__(
        self,
        run_directory: str | PathLike[str],
        study: StudyLike | None = None,
        settings: Mapping[str, Any] | None = None,
    ) -> None:
        if is_app_directory(run_directory):
            raise InputError(f"{run_directory} is a Flower app's run, which has no logged models.")
        self._run, self._study, self._settings = RunLog.open(run_directory), study, settings

    @property
    def cells(self) -> dict[int, dict[str, Any]]:
        """The swept settings of each cell that has logs, by its index."""
        return {log.cell.index: log.cell.settings for log in self._run.cells if log.blocks}

    def model(
        self,
        client: str | int = "",
        dataset: int | None = None,
        run: int = 0,
        cell: int | str | None = None,
    ) -> LoggedModel:
        """Return a client's final model in one federation.

        Args:
            client: A name or an index; by default, the first scored client. If clients are drawn
                from a table, a name refers to the table's clients.
            dataset: The dataset's index; by default, the first in which `client` participated.
            run: The index of the run on that dataset.
            cell: A name or an index; by default, the first cell with logs.

        Raises:
            InputError: The logs have no such model.
        """
        log = self._locate_federation(cell, dataset, run)[0]
        slots = _find_client_slots(log, client)
        if not (slots >= 0).any():
            raise InputError(f"The client {client!r} took part in no logged dataset.")
        dataset = int(log.datasets[np.argmax(slots >= 0)]) if dataset is None else dataset
        if (slot := slots[log.datasets.searchsorted(dataset)]) < 0:
            suggestions = ", ".join(map(str, log.datasets[slots >= 0][:5]))
            raise InputError(
                f"The client {client!r} is not in dataset {dataset}. Try {suggestions}."
            )
        _, block, federation = self._locate_federation(cell, dataset, run)
        model_index = slot, *divmod(federation, block.runs)
        logged = log.read_models(block)
        columns = {name: column[model_index].copy() for name, column in logged.items()}
        member = log.reports["member"][slot, log.datasets.searchsorted(dataset), 0]
        name = log.cell.population.names[member]
        is_personal = _has_personal_models(log.full_config, logged["model"][:, *model_index[1:]])
        if is_personal:  # if clients are drawn, a slot has a different client in each dataset
            slots = _find_client_slots(log, name)
        return LoggedModel(
            log.cell,
            columns["model"],
            columns.get("scaling"),
            lambda: self._plan,
            lambda: _iterate_replicates(log, slots),
            ModelIdentity(log.cell.index, dataset, run, name),
            is_personal,
        )

    def transcript(
        self, dataset: int | None = None, run: int = 0, cell: int | str | None = None
    ) -> list[DecodedMessage]:
        """Return one federation's decoded messages in the order sent. Arguments are as in `model`.

        Raises:
            InputError: The payloads were not logged, or the codec is a plug-in that the study
                does not name.
        """
        log, block, federation = self._locate_federation(cell, dataset, run)
        preamble, names = log.full_config.preamble, log.full_config.client_names
        if not (preamble.uplink and preamble.downlink):
            raise InputError(f"The reference {preamble.server!r} sends no messages.")
        codecs = [link.codec for link in (preamble.uplink, preamble.downlink) if ":" in link.codec]
        check_trusted_plugins(
            codecs, self._plan if codecs else None, "Decoding", "as fedgap.open(DIR, study)"
        )
        channels = {
            "up": Channel(preamble, preamble.uplink, "up", block),
            "down": Channel(preamble, preamble.downlink, "down", block),
        }
        block_checksums.verify_checksums(
            log.blocks[block], log.full_config, block, (block_checksums.MESSAGES_FILE,)
        )
        messages = []
        for round_number, direction, sent, _, has_payload in read_messages(
            log.blocks[block] / block_checksums.MESSAGES_FILE, block
        ):
            if not has_payload[indices := np.flatnonzero(sent.federations == federation)].all():
                raise InputError(
                    "This federation's payloads were not kept: log.payloads is "
                    f"{log.cell.study.log.payloads}."
                )
            vectors = channels[direction].decode_messages(
                round_number, (sent.clients, sent.federations), sent, indices
            )
            messages += [
                DecodedMessage(
                    round_number,
                    direction,
                    None if client == BROADCAST else names[client],
                    int(bits),
                    vector,
                )
                for client, bits, vector in zip(
                    sent.clients[indices], sent.bits[indices], vectors, strict=True
                )
            ]
        return messages

    @cached_property
    def _plan(self) -> Plan | None:
        return None if self._study is None else make_plan(self._study, self._settings)

    def _locate_federation(
        self, cell: int | str | None, dataset: int | None, run: int
    ) -> tuple[CellLog, Block, int]:
        """Return a federation's cell log, its block, and its index within the block."""
        if isinstance(cell, str) and not cell.isdecimal():
            matches = [
                index
                for index, settings in self.cells.items()
                if settings.get("reference", settings.get("name")) == cell
            ]
            if len(matches) != 1:
                raise InputError(
                    f"{len(matches)} cells with logs have the name {cell!r}. Give an index."
                )
            cell = matches[0]
        log = self._run.get_cell_log(None if cell is None else int(cell))
        dataset = int(log.datasets[0]) if dataset is None else dataset
        for block in log.blocks:
            if block.start <= dataset < block.stop and 0 <= run < block.runs:
                return log, block, (dataset - block.start) * block.runs + run
        raise InputError(
            f"Dataset {dataset}, run {run} is not in the logs of cell {log.cell.index}."
        )


def _has_personal_models(cell: ResolvedConfig, models: Floats) -> bool:
    """Return whether clients end with personal models. `models` is [scored client, parameter].

    The logged models decide, with one exception: after a built-in algorithm that only follows the
    downlink they differ by quantization or by the requested noise alone. With one logged model
    there is nothing to compare, so any other algorithm is assumed to personalize.
    """
    follows_downlink = (
        "downlink-only" in cell.description.client_traits
        and ":" not in cell.study.client.algorithm
        and cell.preamble.server != "none"
        and not cell.description.adapts
    )
    if follows_downlink or len(cell.population.names) == 1:
        return False
    return len(models) == 1 or bool((models != models[0]).any())


def _find_client_slots(log: CellLog, client: str | int) -> Indices:
    """Return [dataset] the client's slot, or -1 where it did not participate."""
    cell = log.cell
    if not (cell.draws_clients and client in cell.population.names):
        return np.full(len(log.datasets), cell.find_client_index(client))
    present = log.reports["member"][..., 0] == cell.find_client_index(client, members=True)
    return np.where(present.any(axis=0), present.argmax(axis=0), -1)


def _iterate_replicates(log: CellLog, slots: Indices) -> Iterator[ReplicateModel]:
    """Yield the model in [dataset] `slots` for every dataset and run."""
    units = log.datasets if log.dataset_clusters is None else log.dataset_clusters
    for block in log.blocks:
        models, offset = log.read_models(block), int(log.datasets.searchsorted(block.start))
        for dataset, run in np.ndindex(block.dataset_count, block.runs):
            if (slot := slots[offset + dataset]) >= 0:
                columns = {name: column[slot, dataset, run] for name, column in models.items()}
                yield ReplicateModel(
                    units[offset + dataset], columns["model"], columns.get("scaling")
                )
