"""Keyed randomness for the user's code, which may draw from any global generator."""

import pickle
import random
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

_GLOBAL_STATE_LOCK = threading.RLock()


@contextmanager
def isolate_generators(seed: int = 0) -> Iterator[None]:
    """Run torch on one thread, with the generators of torch, NumPy and Python seeded by `seed`.

    The process gets its own thread count and generator states back afterwards.
    """
    with _GLOBAL_STATE_LOCK:
        thread_count, torch_state = torch.get_num_threads(), torch.get_rng_state()
        python_state, numpy_state = random.getstate(), np.random.get_state()  # noqa: NPY002
        torch.set_num_threads(1)
        seed_generators(seed)
        try:
            yield
        finally:
            torch.set_num_threads(thread_count)
            torch.set_rng_state(torch_state)
            random.setstate(python_state)
            np.random.set_state(numpy_state)  # noqa: NPY002


def seed_generators(seed: int, device: torch.device | None = None) -> None:
    """Seed the global generators of torch, NumPy and Python, and those of a `device` that is no CPU."""
    if device is None or device.type == "cpu":
        torch.default_generator.manual_seed(seed)  # much faster than seeding every device
    else:
        torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(divmod(seed, 2**32))  # noqa: NPY002


def get_generator_states() -> dict[str, bytes]:
    """Return each global generator's state by library name, to find out whether code draws from it."""
    return {
        "torch": torch.get_rng_state().numpy().tobytes(),
        "NumPy": pickle.dumps(np.random.get_state()),  # noqa: NPY002
        "Python": pickle.dumps(random.getstate()),
    }
