"""The trial that admits a faster engine: it must agree with the reference engine, to rounding."""

import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

import numpy as np
import torch
from torch import Tensor, nn

from fedgap.client.models.base import OptimizerConfig
from fedgap.client.models.torch.batches import fetch_batch
from fedgap.client.models.torch.engines.base import EvaluationEngine
from fedgap.client.models.torch.engines.reference import ReferenceEngine
from fedgap.client.models.torch.engines.stacked import MAX_STEP_MACS
from fedgap.client.models.torch.engines.training_loop import TrainingLoop
from fedgap.client.models.torch.inspection.dry_run import ModuleProfile
from fedgap.client.models.torch.objective import run_module
from fedgap.client.models.torch.seeding import isolate_generators
from fedgap.client.models.torch.tolerance import RELATIVE_TOLERANCE, is_close
from fedgap.client.models.torch.tracing.translation import UnsupportedError
from fedgap.client.models.torch.vector import TensorLoader
from fedgap.protocol.arrays import Floats
from fedgap.protocol.errors import InputError
from fedgap.protocol.keys import fold_in

_STEP_COUNT = 3
_MIN_BATCH_SIZE, _MAX_BATCH_SIZE = 4, 16
# Rounding can take a ReLU's input across 0, which changes a gradient by far more than rounding. That
# does not recur from other parameters, whereas a fault does. So a small error gets more attempts.
_MAX_ATTEMPTS, _MAX_CHANCE_ERROR = 4, 0.1
_VMAP_FALLBACK = r"There is a performance drop.* for (?:aten::)?([\w:]+)"  # as vmap warns

Train = Callable[..., Floats]  # `Model.train`


class EngineTrial:
    """Compares engines with `reference` on the study's own rows. Each check raises UnsupportedError."""

    def __init__(
        self, reference: ReferenceEngine, profile: ModuleProfile, weight_bound: float
    ) -> None:
        self._reference, self._profile, self._layout = reference, profile, profile.state.layout
        self._reference_loop = TrainingLoop(reference, profile, weight_bound)
        size = int(np.clip(MAX_STEP_MACS // profile.forward_macs, _MIN_BATCH_SIZE, _MAX_BATCH_SIZE))
        self.features = fetch_batch(profile.sample, np.arange(size)[None])[0][0]
        # A step moves the parameters by a thousandth of their norm, whatever the loss's scale.
        norm = float(np.linalg.norm(profile.state.trained_vector))
        rate = min(1e-3 * norm / (profile.state.gradient_norm or norm or 1), 0.01)
        self._optimizer_config = OptimizerConfig(
            rate, steps=_STEP_COUNT, batch_size=size, momentum=0.9
        )
        self._compute_expected_outputs = cache(lambda: self._compute_outputs(reference))

    def draw_vectors(self, count: int, seed: int = 0) -> Floats:
        """Return [count, parameter] vectors near the module's own. Weights at 0 could hide a fault."""
        vectors = np.random.default_rng(seed).random((count, self._layout.size), np.float32)
        vectors -= 0.5
        vectors *= 0.03
        vectors += self._profile.state.trained_vector
        return vectors

    def check_evaluation(self, scorer: EvaluationEngine) -> None:
        """Check the outputs of `scorer`."""
        with _report_failure():
            expected, actual = self._compute_expected_outputs(), self._compute_outputs(scorer)
        if not (expected.isfinite().all() and is_close(expected, actual)):
            raise UnsupportedError("its outputs differ from plain PyTorch's")

    def check_training(self, train: Train, model_count: int, uses_keyed_dropout: bool) -> None:
        """Check the parameters, gradients and statistics of several steps of `train`."""
        for attempt in range(_MAX_ATTEMPTS):
            start = self.draw_vectors(model_count, attempt)
            with _report_failure():
                actual = self._train_models(train, start)
                self._reference.uses_keyed_dropout = uses_keyed_dropout
                try:
                    expected = self._train_models(self._reference_loop.train, start)
                finally:
                    self._reference.uses_keyed_dropout = False
            error, name = self._find_largest_error(start, expected, actual)
            if error <= RELATIVE_TOLERANCE:
                return
            if error > _MAX_CHANCE_ERROR:
                break
        raise UnsupportedError(f"training gives another {name} than in plain PyTorch")

    def check_export(self, create_module: Callable[[], nn.Module]) -> None:
        """Reject the module unless a new instance with a model's values gives that model's outputs."""
        module, vector = create_module(), self._profile.state.trained_vector
        TensorLoader(module).load_values(self._layout.split_vectors(torch.from_numpy(vector)))
        with isolate_generators(), torch.no_grad():
            exported_outputs = run_module(module.eval(), self.features.clone())
        if not is_close(self._compute_outputs(self._reference, vector[None]), exported_outputs):
            raise InputError(
                "model.kind: two instances of the module give different outputs from the same "
                "parameters, so no exported model would have the reported risk. Draw its frozen "
                "values from the global generators of torch, NumPy or Python, which fedgap seeds."
            )

    def _compute_outputs(self, scorer: EvaluationEngine, vectors: Floats | None = None) -> Tensor:
        forward = scorer.create_forward(self.draw_vectors(1) if vectors is None else vectors)
        with isolate_generators(), torch.no_grad():
            return forward(np.zeros(len(self.features), np.int64), self.features)

    def _train_models(self, train: Train, start: Floats) -> tuple[Floats, Floats]:
        """Return the trained vectors, and their momenta: sums of the steps' gradients.

        The last set is a row short, so its model trains apart from the others.
        """
        indices = np.arange(len(start))
        sizes = _STEP_COUNT * len(self.features) - (indices == indices[-1])
        data = self._profile.sample.select_rows(np.arange(sizes.sum()), sizes)
        moments = np.zeros((len(start), 2 * self._layout.size + 1), np.float32)
        with isolate_generators():
            trained = train(
                start, data, indices, fold_in(1, indices), self._optimizer_config, None, moments
            )
        return trained, moments[:, : self._layout.size]

    def _find_largest_error(
        self, start: Floats, expected: tuple[Floats, Floats], actual: tuple[Floats, Floats]
    ) -> tuple[float, str]:
        """Return the largest relative error of any tensor's gradient or change, and its name."""
        (expected_vectors, expected_momenta), (vectors, momenta) = expected, actual

        def compute_norms(values: Floats) -> dict[str, float]:
            views = self._layout.split_vectors(torch.from_numpy(values))
            return {name: torch.linalg.vector_norm(view).item() for name, view in views.items()}

        gradient_norms, value_norms = compute_norms(expected_momenta), compute_norms(start)
        change_norms = compute_norms(expected_vectors - start)
        gradient_errors = compute_norms(momenta - expected_momenta)
        value_errors = compute_norms(vectors - expected_vectors)
        # A gradient that should be 0 is rounding error on the scale of the others, and a change is
        # rounded on the scale of its tensor.
        gradient_floor = 0.03 * max(gradient_norms.values()) + 1e-30
        errors = [
            (gradient_errors[name] / (gradient_norms[name] + gradient_floor), name)
            for name in self._layout.trainable
        ] + [
            (error / (change_norms[name] + 0.01 * value_norms[name] + 1e-30), name)
            for name, error in value_errors.items()
        ]
        return max((np.nan_to_num(error, nan=np.inf), name) for error, name in errors)


@contextmanager
def _report_failure() -> Iterator[None]:
    """Turn any error into an UnsupportedError: the module has already run in the dry run."""
    # Raised as an error, vmap's warning would be printed with a traceback if another error followed.
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", _VMAP_FALLBACK)
        try:
            yield
        except Exception as error:
            message = str(error).partition("\n")[0].partition(". ")[0].removesuffix(".")
            raise UnsupportedError(message) from error
    for warning in caught:
        if fallback := re.match(_VMAP_FALLBACK, str(warning.message)):
            raise UnsupportedError(f"PyTorch has no batched form of {fallback[1]}")
