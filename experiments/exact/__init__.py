"""Exact results for a finite system, by enumeration."""

from collections.abc import Mapping
from typing import Any

from fedgap.experiments.exact.enumeration import Points, System, WeightedTranscript
from fedgap.experiments.exact.results import compute_results
from fedgap.experiments.planning.plan import StudyLike, make_plan
from fedgap.protocol.errors import InputError

__all__ = ["System", "WeightedTranscript", "exact", "system"]


def exact(
    study: StudyLike, settings: Mapping[str, Any] | None = None, dataset: Points | None = None
) -> dict[str, Any]:
    """Compute every client's exact risks, gap and closed forms.

    Args:
        study: A study with a finite source and table models: a file, an example's name or its
            tables.
        settings: Overrides of the study, by dotted key.
        dataset: Each client's points, on which the meta-algorithms are reported. The default is the
            most probable dataset.

    Returns:
        The output of `fedgap exact --json`. For a sweep, "cells" has one result for each cell.

    Raises:
        InputError: If the study is invalid, not finite, or too large to enumerate.
    """
    plan = make_plan(study, settings)
    for refused in plan.manifest.refused:
        raise InputError(refused.reason)
    # Construct all systems first, so that every size is checked before any enumeration.
    systems = [System(cell, plan.study_directory) for cell in plan.manifest.cells]
    # A system's tables are large, so each is released once its results are computed.
    cells = [compute_results(systems.pop(0), dataset) for _ in plan.manifest.cells]
    return {"name": plan.manifest.name} | (
        {"cells": cells} if plan.manifest.study.sweep else cells[0]
    )


def system(study: StudyLike, settings: Mapping[str, Any] | None = None) -> System:
    """Return the enumerated system, for its joint distributions and transcript weights.

    `study` and `settings` are as for `exact`.

    Raises:
        InputError: If `exact` would raise it, or the study has several cells.
    """
    plan = make_plan(study, settings)
    if len(plan.manifest.cells) > 1:
        raise InputError(
            f"sweep: expected one cell, received {len(plan.manifest.cells)}. "
            "Pass settings={'sweep': {}} and that cell's keys."
        )
    return System(plan.manifest.cells[0], plan.study_directory)
