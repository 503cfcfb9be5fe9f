"""Runs a study on Flower processes: SuperLink, a server and nodes, on one or several machines."""

import os
from pathlib import Path

APP = Path(__file__).with_name("app")  # The app directory to pass to `flwr run`.

os.environ["FLWR_TELEMETRY_ENABLED"] = "0"  # Flower reads this on import.
