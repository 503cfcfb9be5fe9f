"""Detection of distinct nodes that report the same client name, which is their `partition-id`."""

from collections import defaultdict
from collections.abc import Iterable

from fedgap.protocol.log.app_log import MAX_LISTED_NAMES, AppLogEntry


class NodeNameTracker:
    """Tracks when each node was active, from the entries of a log in order.

    A node is active from the first message that it answers to its last reply. Nodes of one name that
    are active at the same time are distinct clients. If their periods are disjoint, they are one
    client that restarted.
    """

    def __init__(self) -> None:
        self.duplicates: set[str] = set()
        # By name and node index: the message count at the time of that node's last reply.
        self.last_replies: defaultdict[str, dict[int, int]] = defaultdict(dict)
        self._first_messages: dict[int, int] = {}

    def add_reply(self, entry: AppLogEntry, name: str, message_count: int) -> None:
        """Record a successful reply that arrived after the server sent `message_count` messages."""
        first_message = self._first_messages.setdefault(entry.client, entry.message)
        last_replies = self.last_replies[name]
        if name not in self.duplicates and any(
            index != entry.client and count >= first_message
            for index, count in last_replies.items()
        ):
            self.duplicates.add(name)
        last_replies[entry.client] = message_count


def describe_duplicates(names: Iterable[str]) -> str:
    """Return a warning about nodes that share these names."""
    return (
        f"Several nodes ran at the same time with partition-id {format_names(names)}. Each counts "
        "as a client of its own, named PARTITION#1, PARTITION#2 and so on. If they load the same "
        "data, the intervals are too narrow: give each node its own partition-id."
    )


def format_names(names: Iterable[str]) -> str:
    """Return the first `MAX_LISTED_NAMES` of `names` in sorted order, and the count of the others."""
    ordered = sorted(names)
    other_count = len(ordered) - MAX_LISTED_NAMES
    return ", ".join(ordered[:MAX_LISTED_NAMES]) + (
        f" and {other_count:,} more" * (other_count > 0)
    )
