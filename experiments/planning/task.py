"""Infers whether an integer target holds class labels or quantities."""

import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np

from fedgap.client.models import build_model
from fedgap.client.sources import open_source
from fedgap.client.sources.data import DataSpec, PackedDatasets
from fedgap.protocol.config.study import Study
from fedgap.protocol.errors import InputError


def infer_task(study: Study, study_directory: Path) -> Study:
    """Return `study`, with `data.task` set if only classification suits its model and loss.

    Raises:
        InputError: The task is ambiguous, so the user must set it.
    """
    source = open_source(study, study_directory)
    spec, class_count = source.spec, source.spec.possible_class_count
    if not class_count or study.model.kind == "mean":
        return study

    def load_labeled_examples() -> PackedDatasets:
        examples = spec.load_examples()
        return replace(
            examples, targets=np.arange(len(examples.targets), dtype=np.float32) % class_count
        )

    def can_build_model(candidate_spec: DataSpec) -> bool:
        try:
            with warnings.catch_warnings(action="ignore"):  # this is only a trial build
                build_model(
                    study.model.kind, study.model.options, candidate_spec, source.population.samples
                )
        except InputError:
            return False
        return True

    if not can_build_model(
        replace(spec, class_count=class_count, example_loader=load_labeled_examples)
    ):
        return study
    if study.data.source not in ("file", "dataset"):
        raise InputError(
            f"data.source: the targets of {study.data.source} are whole numbers with {class_count} values. "
            "Give it the attribute `classes`: their number if they are labels, or 0 if they are not."
        )
    if can_build_model(spec):
        raise InputError(
            f"data.task: the target is whole numbers with {class_count} values, and {study.model.kind} "
            'can take them as labels or as quantities. Set data.task = "classification" or '
            'data.task = "regression".'
        )
    data = study.data.model_copy(update={"task": "classification"})
    return study.model_copy(update={"data": data})
