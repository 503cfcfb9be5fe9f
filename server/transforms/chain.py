"""Selects and orders the server transforms."""

from fedgap.protocol.config.preamble import Preamble
from fedgap.protocol.rounds.blocks import Block
from fedgap.server.aggregators import Aggregator
from fedgap.server.downlink.base import DownlinkEncoder
from fedgap.server.downlink.unicast import UnicastDownlink
from fedgap.server.transforms.base import ServerTransform
from fedgap.server.transforms.compensation import DelayCompensator
from fedgap.server.transforms.control_variates import VariateAveraging
from fedgap.server.transforms.damping import CurvatureDamping, Damping, OvershootDamping
from fedgap.server.transforms.lag_correction import LagCorrection
from fedgap.server.transforms.outliers import OverflowGuard
from fedgap.server.transforms.privacy import GaussianMechanism, NoiseSource


def build_server_transforms(
    preamble: Preamble,
    block: Block,
    aggregator: Aggregator,
    downlink: DownlinkEncoder,
    noise_source: NoiseSource,
) -> list[ServerTransform]:
    """Return the transforms that `preamble` enables for `block`, in the order of application."""
    parameter_count, federation_count = preamble.shared_parameter_count, block.federation_count
    chain: list[ServerTransform] = []
    if preamble.tolerated_outliers:
        chain.append(OverflowGuard(preamble, aggregator, federation_count))
    if preamble.privacy:
        chain.append(GaussianMechanism(preamble.privacy, block, noise_source))
    if isinstance(downlink, UnicastDownlink) and not downlink.is_lossless:
        chain.append(LagCorrection(downlink, federation_count))
    compensator = preamble.compensation and DelayCompensator(
        preamble.compensation, downlink, parameter_count, federation_count
    )
    if compensator:
        chain.append(compensator)
    if preamble.noise:
        damping = Damping(preamble.noise, parameter_count, federation_count)
        chain.append(
            CurvatureDamping(damping, compensator)
            if compensator
            else OvershootDamping(damping, downlink)
        )
    if preamble.layout.has_role("variate"):
        chain.append(VariateAveraging())  # last, because it widens the step
    return chain
