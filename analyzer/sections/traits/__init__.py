"""The traits of the source, clients and server in [B], and their tests against the logs."""

from collections.abc import Iterator
from typing import NamedTuple

from fedgap.analyzer.io.logs import CellLog
from fedgap.analyzer.report.document import DocumentBlock, Heading, ReportTable
from fedgap.analyzer.sections.traits.claims import TraitClaims
from fedgap.analyzer.sections.traits.refutation import find_refutations, find_untested_traits
from fedgap.analyzer.sections.traits.server_rounds import (
    EvidenceMessage,
    read_evidence_messages,
    read_server_rounds,
)

_DEFAULT_MAX_MESSAGES = 300_000  # examined in every analysis


class RefutedTrait(NamedTuple):
    """A trait that the server claims, and the messages that refute it."""

    trait: str
    reason: str
    messages: list[EvidenceMessage]


class TraitClassification(NamedTuple):
    """The unrefuted claims, and how the server's claims were tested."""

    source: list[str]
    client: list[str]
    server: list[str]
    messages_examined: int
    untested: list[str]
    refuted: list[RefutedTrait]

    def build_blocks(self) -> Iterator[DocumentBlock]:
        """Yield the claims, and the evidence against each refuted one."""
        yield Heading("What the components claim to be")
        claims = {"Source": self.source, "Client": self.client, "Server": self.server}
        lines = [
            f"{component}: {', '.join(traits)}." for component, traits in claims.items() if traits
        ]
        if self.messages_examined:
            lines.append(f"The server's claims were tested on {self.messages_examined:,} messages.")
        if self.untested:
            lines.append(
                f"Not put to the test: {', '.join(self.untested)}. That takes uplinks that repeat, "
                "as with several runs of a system that draws nothing, or with few bits."
            )
        yield "\n".join(lines) or "No component declares a trait."
        for trait, reason, messages in self.refuted:
            yield f"The server claims to be {trait}, and is not: {reason}."
            keys = ["dataset", "run", "round", "client", "fingerprint"]
            rows = [
                [str(getattr(message, key)).replace("None", "all") for key in keys]
                for message in messages
            ]
            yield ReportTable("Downlink messages that show it", keys, rows)


def classify_traits(
    log: CellLog, max_messages: float = _DEFAULT_MAX_MESSAGES
) -> tuple[TraitClaims, TraitClassification]:
    """Test the claimed traits against about the first `max_messages` messages of `log`.

    Returns:
        The claims that were not refuted, and the classification to report.
    """
    claims, message_count, untested, refuted = TraitClaims.from_config(log.full_config), 0, [], []
    if claims.server:
        rounds, message_count = read_server_rounds(log, max_messages)
        for trait, reason, indices in find_refutations(rounds, list(claims.server)):
            messages = [
                message
                for index in indices
                for message in read_evidence_messages(log, rounds, index)
            ]
            refuted.append(RefutedTrait(trait, reason, messages))
            claims.server.remove(trait)
        untested = find_untested_traits(rounds, claims.server)
    if "downlink-only" in claims.client and _has_personal_models(log, claims):
        claims.client.remove("downlink-only")
    return claims, TraitClassification(*claims, message_count, untested, refuted)


def _has_personal_models(log: CellLog, claims: TraitClaims) -> bool:
    """Return whether clients with equal downlinks have different final models, without noise."""
    if "uniform" not in claims.server or {"deviation", "law"} & log.reports.keys():
        return False
    fingerprints = log.reports["model_fingerprint"]
    return bool((fingerprints != fingerprints[0]).any())
