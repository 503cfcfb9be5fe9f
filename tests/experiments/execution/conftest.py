import pytest

import fedgap


@pytest.fixture
def skip_report(monkeypatch):
    """Make `fedgap.run` and `fedgap.analyze` write no report, for tests that reuse a directory."""
    monkeypatch.setattr(fedgap.Analysis, "save_report", lambda self: None)
