"""The Gaussian mechanism of client-level DP-FedAvg (McMahan et al., 2018)."""

import hmac
from dataclasses import dataclass, field, replace

import numpy as np

from fedgap.protocol import keys
from fedgap.protocol.arrays import Doubles, Keys
from fedgap.protocol.config.cell import ResolvedConfig
from fedgap.protocol.config.preamble import PrivacyConfig
from fedgap.protocol.rounds.blocks import Block
from fedgap.server.transforms.base import DecodedUplink, ServerTransform


@dataclass(frozen=True)
class NoiseSource:
    """The mechanism's randomness: a function of `key`, dataset, run, round and coordinate.

    `key` is a secret AES-256 key, or an integer seed for reproducible noise.
    """

    key: bytes | int = field(repr=False)

    def draw_normal(self, block: Block, round_number: int, count: int) -> Doubles:
        """Return standard normal values [federation, count], independent across federations."""
        if isinstance(self.key, int):
            federation_keys = keys.fold_in(
                keys.derive_root_key(self.key, "privacy"), block.dataset_indices, block.run_indices
            )
            return keys.draw_normal(keys.fold_in(federation_keys, round_number), count)
        from scipy.special import ndtri

        words = _generate_keystream(self.key, block, round_number, count)
        noise: Doubles = ndtri(keys.convert_to_uniform(words))
        return noise


def create_noise_source(cell: ResolvedConfig, run_secret: bytes | None) -> NoiseSource:
    """Return the source of `cell`, keyed by `privacy.noise_seed` or else by `run_secret`.

    Cells share the noise of a seed. From a secret, each cell gets an independent key.
    """
    if not cell.study.privacy.needs_secret:
        return NoiseSource(cell.study.privacy.noise_seed or 0)
    if not run_secret:
        raise ValueError(f"Cell {cell.index} has secret noise, but run_secret is not given.")
    return NoiseSource(hmac.digest(run_secret, f"cell {cell.index}".encode(), "sha256"))


def _generate_keystream(key: bytes, block: Block, round_number: int, count: int) -> Keys:
    """Return uniform 64-bit words [federation, count] from AES in counter mode.

    The 128-bit counter is (dataset, run, round, index). The counters of a block of federations are
    not consecutive, so they are built here, and ECB encrypts them all in one call.
    """
    from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

    counters = np.empty((block.federation_count, (count + 1) // 2, 4), "<u4")
    counters[..., 0] = block.dataset_indices[:, None]
    counters[..., 1] = block.run_indices[:, None]
    counters[..., 2] = round_number
    counters[..., 3] = np.arange(counters.shape[1])
    keystream = Cipher(algorithms.AES(key), modes.ECB()).encryptor().update(counters.tobytes())
    return np.frombuffer(keystream, "<u8").reshape(block.federation_count, -1)[:, :count]


class GaussianMechanism(ServerTransform):
    """Replaces the uplink by one row: (Σ_k Δ_k min(1, C / ‖Δ_k‖) + N(0, z² C² I)) / participants.

    Updates are clipped after decoding, so no codec can make one exceed the norm C. The denominator
    is fixed, so it does not reveal which clients participated.
    """

    def __init__(self, config: PrivacyConfig, block: Block, noise_source: NoiseSource) -> None:
        self._config, self._block, self._noise_source = config, block, noise_source

    def transform_uplink(self, uplink: DecodedUplink) -> DecodedUplink:
        updates, clip = uplink.vectors, self._config.clip
        norms = np.sqrt(np.einsum("kfp,kfp->kf", updates, updates, dtype=np.float64))
        clip_factors = (clip / np.maximum(norms, clip)).astype(np.float32)
        total = np.einsum("kf,kfp->fp", clip_factors, updates)
        normal = self._noise_source.draw_normal(self._block, uplink.round_number, updates.shape[-1])
        noise = self._config.noise_multiplier * clip * normal
        mean = ((total + noise) / uplink.preamble.participants).astype(np.float32)
        return replace(uplink, vectors=mean[None], weights=np.ones((1, len(mean)), np.float32))
