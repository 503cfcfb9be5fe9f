"""Check that the distribution logged in one run is all of P(θ | z_0), given the preamble.

Otherwise, comparing datasets would also measure the initialization, the codec's keys or the
minibatches: an untrained network would appear to hold thousands of nats.
"""

import numpy as np

from fedgap.analyzer.io.logs import CellLog
from fedgap.analyzer.sections.traits.claims import TraitClaims, uses_codec_keys
from fedgap.protocol.rounds.messages import RiskKey

_UNDECLARED_RANDOMNESS_REASON = (
    "the client algorithm may make random draws of its own, which would be mistaken for "
    "information. If it makes none, give it traits = ('deterministic',)"
)


def explain_unlogged_randomness(log: CellLog, claims: TraitClaims) -> str | None:
    """Return which randomness besides the data differs between runs, and the fix; or None."""
    cell, preamble = log.full_config, log.full_config.preamble
    if _has_identical_runs(log):
        return None
    is_deterministic = "deterministic" in cell.description.client_traits
    if ":" in cell.study.client.algorithm and not is_deterministic:
        return _UNDECLARED_RANDOMNESS_REASON
    if preamble.privacy and preamble.privacy.noise_multiplier:
        return (
            "the noise of differential privacy is new in every run, and no client's log has its "
            "distribution"
        )
    if preamble.shared_by:
        return None
    sources = {
        "the starting model": not _has_common_initial_model(log),
        "the codec's keys": uses_codec_keys(preamble),
        "the minibatches": not is_deterministic,
        "the schedule": bool(preamble.uplink)
        and (preamble.participants < preamble.clients or preamble.dropout > 0),
        "the server's draws": bool(preamble.uplink) and "deterministic" not in claims.server,
        "the model's own draws": ":" in cell.study.model.kind,
    }
    active_sources = [source for source, is_random in sources.items() if is_random]
    if not active_sources and _has_equal_run_risks(log):
        return None
    return (
        f"models differ by chance ({', '.join(active_sources) or 'from run to run'}), "
        "not only by their data: "
        "set replicates.shared_preamble = true"
    )


def _has_common_initial_model(log: CellLog) -> bool:
    """Return whether all initial models have the same risks."""
    initial_risks = log.risks.get(RiskKey(0, "train", "loss"), [])
    return bool(initial_risks) and all(
        (risks == risks[:, :, :1, :1]).all() for _, risks in initial_risks
    )


def _has_equal_run_risks(log: CellLog) -> bool:
    """Return whether each dataset's training risk is equal across runs, as equal centers imply."""
    risks = log.reports["progress"][..., -1]
    return bool(np.allclose(risks, risks[:, :, :1], rtol=1e-5, atol=0))


def _has_identical_runs(log: CellLog) -> bool:
    """Return whether there are several runs, and those of each dataset are bitwise identical."""
    columns = (log.reports[name] for name in ("transcript", "progress"))
    return log.cell.study.replicates.runs > 1 and all(
        (column == column[:, :, :1]).all() for column in columns
    )
