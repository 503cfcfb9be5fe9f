"""The sources of the clients' data, and their registry."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from fedgap.client.sources.base import SampleRequest, SourceConfig
from fedgap.client.sources.custom import open_sampler
from fedgap.client.sources.data import PackedDatasets
from fedgap.client.sources.source import Source
from fedgap.client.sources.synthetic.pooling import build_pooled_source
from fedgap.protocol.config import components
from fedgap.protocol.config.study import DataTable, Study
from fedgap.protocol.errors import InputError

__all__ = ["SOURCES", "SampleRequest", "Source", "SourceConfig", "open_source"]

SOURCES = {
    "gaussian": "fedgap.client.sources.synthetic.gaussian:GaussianSource",
    "linear": "fedgap.client.sources.synthetic.linear:LinearSource",
    "low-dim": "fedgap.client.sources.synthetic.low_dim:LowDimSource",
    "digits": "fedgap.client.sources.digits:DigitsSource",
    "finite": "fedgap.client.sources.synthetic.finite:FiniteSource",
    "file": "fedgap.client.sources.file:FileSource",
    "dataset": "fedgap.client.sources.dataset:create_dataset_source",
}
_EXAMPLE_DATASET_COUNT, _EXAMPLE_ROW_COUNT = 8, 24


def open_source(study: Study, study_directory: Path) -> Source:
    """Open the source that the [data] table of `study` selects.

    Args:
        study: The validated study.
        study_directory: The base of the study's relative paths.

    Raises:
        InputError: A key of [data] is invalid, or the data cannot be read.
    """
    factory = components.resolve_factory(study.data.source, SOURCES, "data.source")
    component = components.instantiate_component(
        factory, study.data.options, "data", sibling_keys=DataTable.model_fields
    )
    if study.data.samples == "all" and not (study.data.source == "dataset" and component.test):
        raise InputError(
            'data.samples: "all" leaves no rows to test on. It needs source = "dataset" and '
            "data.test."
        )
    samples = None if study.data.samples == "half" else study.data.samples
    config = SourceConfig(study.clients, samples, study.seed, study_directory, study.model.kind)
    source: Source = (
        component.open(config) if hasattr(component, "open") else open_sampler(component, config)
    )
    if study.data.pool:
        source = build_pooled_source(source, study.data.pool, config)
    if study.data.samples == "half" and not source.load_pool:
        raise InputError('data.samples: "half" needs a table. Give a number, or set data.pool.')
    return replace(
        source, spec=replace(source.spec, example_loader=partial(_draw_examples, source))
    )


def _draw_examples(source: Source) -> PackedDatasets:
    """Draw small training sets from a few members. Every process draws the same ones."""
    samples = np.array(source.population.samples)
    members = np.resize(
        np.unique(np.linspace(0, len(samples) - 1, _EXAMPLE_DATASET_COUNT).astype(int)),
        _EXAMPLE_DATASET_COUNT,
    )
    return source.draw(
        SampleRequest(
            0,
            "train",
            np.arange(len(members)),
            members,
            members,
            np.minimum(samples[members], _EXAMPLE_ROW_COUNT),
        )
    )
