"""The components that a study configures for its clients."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from fedgap.client.algorithms import Algorithm, build_algorithm
from fedgap.client.models import build_model
from fedgap.client.models.base import Model
from fedgap.client.sources import Source, open_source
from fedgap.protocol.config.study import Study


@dataclass(frozen=True)
class ClientComponents:
    """The data source, model and algorithm. Each client process builds them once per cell."""

    source: Source
    model: Model
    algorithm: Algorithm

    @classmethod
    def from_study(cls, study: Study, study_directory: Path) -> Self:
        """Build the components of `study`, whose relative paths start at `study_directory`."""
        algorithm, source = build_algorithm(study.client), open_source(study, study_directory)
        sample_counts = source.population.samples
        model = build_model(study.model.kind, study.model.options, source.spec, sample_counts)
        algorithm.check_study(model, len(sample_counts))
        return cls(source, model, algorithm)
