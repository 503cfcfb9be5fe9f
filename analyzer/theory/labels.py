"""Display labels of the information terms, shared by exact and estimated results."""

from collections.abc import Sequence

from fedgap.protocol.arrays import Array

TERM_LABELS = {
    "mutual_information": "I",
    "lautum_information": "L",
    "j": "J",
    "divergence_to_own_gibbs": "D to own Gibbs",
    "divergence_to_other_gibbs": "D to another's",
}
FAMILY_LABELS = {
    "data_dependent": ("λ", "Data-dependent, in nats: gap = λ (I + L + J) = λ (another's - own)"),
    "model_dependent": ("α", "Model-dependent, in nats: gap = α (I + L + J) = α (another's - own)"),
}
_MAX_VALUES_SHOWN = 8


def format_vector(values: Sequence[float] | Array, format_spec: str = ".4f") -> str:
    """Format the first probabilities of a distribution, or the first coordinates of a model."""
    return " ".join(f"{value:{format_spec}}" for value in values[:_MAX_VALUES_SHOWN]) + " …" * (
        len(values) > _MAX_VALUES_SHOWN
    )
