"""`fedgap node`"""

from fedgap.commands import Device, Settings, StudyName
from fedgap.commands.link import (
    ADDRESS,
    CREDENTIALS,
    DEFAULT_TIMEOUT_SECONDS,
    Credentials,
    Link,
    TimeoutOption,
    print_status,
)


def node(
    study: StudyName,
    link: Link = ADDRESS,
    settings: Settings = None,
    credentials: Credentials = CREDENTIALS,
    patience: TimeoutOption = DEFAULT_TIMEOUT_SECONDS,
    device: Device = "cpu",
) -> None:
    """Host some of a study's clients for the server of a link, until it has finished."""
    from fedgap.experiments.deployment.handshake import make_role_plan
    from fedgap.protocol.config.settings import parse_settings

    plan = make_role_plan(study, parse_settings(settings or ()), device)
    plan.check_device()

    from fedgap.experiments.deployment.connection import connect_to_link
    from fedgap.experiments.deployment.node_loop import serve_node

    serve_node(
        plan,
        connect_to_link(link, credentials.expanduser(), "node", patience, print_status),
        patience,
        print_status,
    )
