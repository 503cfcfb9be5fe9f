"""A block's checksum file: the checksums of its tables, its identity, and its config hash."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from fedgap.protocol.config.cell import ResolvedConfig
from fedgap.protocol.config.settings import flatten_tables
from fedgap.protocol.config.study import Study
from fedgap.protocol.errors import DamageError, detect_resource_error
from fedgap.protocol.log.manifest import compute_file_checksum, compute_json_checksum
from fedgap.protocol.rounds.blocks import Block

MESSAGES_FILE = "messages/part.parquet"
LEDGER_FILE = "ledger.parquet"
REPORTS_FILE = "reports.parquet"
RISKS_FILE = "risks.parquet"
MODELS_FILE = "models.parquet"
SCORES_FILE = "scores.parquet"
ROWS_FILE = "rows.parquet"
REQUIRED_FILES = (MESSAGES_FILE, LEDGER_FILE, REPORTS_FILE, RISKS_FILE, MODELS_FILE)
CHECKSUM_FILE = "seal.json"


def get_immutable_settings(study: Study) -> dict[str, Any]:
    """Return, by dotted key, the settings that cannot change within a run directory."""
    mutable_keys: Any = {"analysis": True, "replicates": {"datasets"}}
    return flatten_tables(study.model_dump(mode="json", exclude=mutable_keys))


def get_resolved_settings(cell: ResolvedConfig) -> dict[str, Any]:
    """Return the resolved fields of `cell` that its blocks depend on."""
    return cell.model_dump(mode="json", include={"index", "preamble", "compared", "checkpoints"})


def compute_config_hash(
    cell: ResolvedConfig, inputs: Mapping[str, str], versions: Mapping[str, str]
) -> str:
    """Return the hash of all that determines the blocks of `cell`, for its field `origin`.

    It is computed once and stored, because a later release may serialize the same cell differently.
    """
    return compute_json_checksum(
        [get_immutable_settings(cell.study), get_resolved_settings(cell), inputs, versions]
    )


def write_checksums(directory: Path, cell: ResolvedConfig, block: Block) -> None:
    """Write the checksum file for the Parquet files in the block's `directory`."""
    tables = sorted(path.relative_to(directory).as_posix() for path in directory.rglob("*.parquet"))
    entries = {"block": _format_block_id(cell, block), "origin": cell.origin}
    entries |= {name: compute_file_checksum(directory / name) for name in tables}
    (directory / CHECKSUM_FILE).write_text(json.dumps(entries, separators=(",", ":")), "utf-8")


def verify_checksums(
    directory: Path, cell: ResolvedConfig, block: Block, names: Iterable[str] | None = None
) -> None:
    """Verify the files `names`, or all, in the block's `directory`.

    Raises:
        DamageError: A file is missing or modified, or the block belongs to another cell or run.
    """
    try:
        entries = json.loads((directory / CHECKSUM_FILE).read_bytes())
        block_id, config_hash = (
            entries.pop("block"),
            entries.pop("origin", ""),
        )  # format 1 has no origin
        checksums = {name: entries[name] for name in names or (*REQUIRED_FILES, *entries)}
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        if detect_resource_error(error):  # not evidence of damage
            raise
        raise DamageError(f"{directory / CHECKSUM_FILE} is missing or damaged.") from error
    if block_id != _format_block_id(cell, block):
        raise DamageError(f"{directory / CHECKSUM_FILE} is damaged, or belongs to another block.")
    if config_hash != cell.origin:
        raise DamageError(
            f"{directory / CHECKSUM_FILE} is damaged, or its block comes from another run, with other "
            "settings, data, plug-ins or versions."
        )
    for name, checksum in checksums.items():
        if not (directory / name).is_file():
            raise DamageError(
                f"{directory / name} is missing, although its {CHECKSUM_FILE} lists it."
            )
        if compute_file_checksum(directory / name) != checksum:
            raise DamageError(
                f"{directory / name} is damaged: it does not match its {CHECKSUM_FILE}."
            )


def _format_block_id(cell: ResolvedConfig, block: Block) -> str:
    return f"{cell.preamble.key:016x}/{cell.index}/{block.start}-{block.stop}"
