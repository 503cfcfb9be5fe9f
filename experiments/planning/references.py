"""The cells that `references` adds to a study."""

from pathlib import Path

from fedgap.experiments.planning.resolve import resolve_cell
from fedgap.protocol.config.cell import ResolvedConfig
from fedgap.protocol.config.study import DownlinkTable, LinkTable, PrivacyTable, ServerTable, Study
from fedgap.protocol.errors import InputError


def add_reference_cells(
    cells: list[ResolvedConfig], study_directory: Path, first_index: int
) -> list[ResolvedConfig]:
    """Return `cells` with their `references` set, followed by new cells from `first_index` on.

    A reference that several cells share is added once. One that equals an existing cell is not.
    """
    index_by_study = {_serialize_study(cell.study): cell.index for cell in reversed(cells)}
    linked, added = [], list[ResolvedConfig]()
    for cell in cells:
        reference_indices = {}
        for name in cell.study.references:
            study = _derive_reference_study(cell.study, name)
            if (serialized := _serialize_study(study)) not in index_by_study:
                index_by_study[serialized] = first_index + len(added)
                try:
                    reference = resolve_cell(
                        study,
                        study_directory,
                        index_by_study[serialized],
                        cell.settings | {"reference": name},
                    )
                except InputError as error:
                    raise InputError(f"references: {name} cannot be run. {error}") from error
                added.append(reference.model_copy(update={"is_reference": True}))
            reference_indices[name] = index_by_study[serialized]
        linked.append(cell.model_copy(update={"references": reference_indices}))
    return linked + added


def _derive_reference_study(study: Study, name: str) -> Study:
    server = study.server if name == "float32" else ServerTable(algorithm=name)
    return study.model_copy(
        update={
            "server": server,
            "privacy": study.privacy if name == "float32" else PrivacyTable(),
            "uplink": LinkTable(),
            "downlink": DownlinkTable(to=study.downlink.to if name == "float32" else "all"),
        }
    )


def _serialize_study(study: Study) -> str:
    return study.model_dump_json(exclude={"references"})
