"""The definitions, lemmas and theorems of [B], on finite probability tables. docs/information.md maps them.

[B] is Bermudez, Perlaza, Esnaola and Poor, Statistical Federated Learning and Generalization,
Inria RR-9599, 2025. Information is in nats.
"""

from fedgap.analyzer.theory.dependence import lautum_information, mutual_information
from fedgap.analyzer.theory.family import Family, Triangle
from fedgap.analyzer.theory.joint import Joint
from fedgap.analyzer.theory.measures import NotApplicable
from fedgap.analyzer.theory.mixture import Mixture
from fedgap.analyzer.theory.tables import (
    cumulant,
    gap_between,
    gap_to_gibbs,
    gibbs,
    objective,
    optimum,
    relative_entropy,
    risk_gap,
)
from fedgap.analyzer.theory.thresholds import Bounds

__all__ = [
    "Bounds",
    "Family",
    "Joint",
    "Mixture",
    "NotApplicable",
    "Triangle",
    "cumulant",
    "gap_between",
    "gap_to_gibbs",
    "gibbs",
    "lautum_information",
    "mutual_information",
    "objective",
    "optimum",
    "relative_entropy",
    "risk_gap",
]
