"""Progress is reported while a long block runs."""

import io

import pytest
from rich.console import Console

from fedgap.experiments.execution.progress import RunProgress
from fedgap.experiments.planning.plan import make_plan
from fedgap.experiments.runtimes import local
from fedgap.server.rounds import Job

SLOW_CLIENT_SOURCE = """
import time
from fedgap import Choice, Speech

class Slow:
    def speak(self, turn):
        time.sleep(0.4)
        return Speech(0 * turn.held)

    def finish(self, turn):
        return Choice(turn.held)
"""


@pytest.mark.parametrize("workers", [1, 2])
def test_a_block_reports_its_rounds(tmp_path, workers):
    (tmp_path / "slow_client.py").write_text(SLOW_CLIENT_SOURCE)
    tables = (
        'data.source = "gaussian"\nmodel.kind = "mean"\nclient.algorithm = "slow_client:Slow"\n'
    )
    (tmp_path / "study.toml").write_text(
        f"clients = 1\nrounds = 3\nreplicates.datasets = 4\n{tables}"
    )
    plan, progress_values = make_plan(tmp_path / "study.toml"), []
    (cell,) = plan.manifest.cells
    with local.start_runtime(plan, tmp_path, workers) as execute:
        next(execute([Job(cell, *cell.list_blocks())], progress_values.append))
    assert {1, 2, 3} & set(progress_values)
    assert set(progress_values) <= {0, 1, 2, 3, 4}
    assert progress_values == sorted(progress_values)


def test_a_log_gets_a_line_each_tenth_and_each_minute():
    now, text = 0, io.StringIO()
    with RunProgress(Console(file=text, get_time=lambda: now), 1) as progress:
        for now, fraction in (1, 0.01), (30, 0.02), (61, 0.03), (70, 0.09), (71, 0.1):  # noqa: B007
            progress.update_partial_progress(fraction)
    assert [line.split()[0] for line in text.getvalue().splitlines()] == ["3%", "10%"]
