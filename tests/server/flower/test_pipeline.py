"""The pipeline, on nodes that run in the test's process."""

import pytest
from flwr.app import RecordDict

from fedgap.client.flower.client_app import StudyNode
from fedgap.experiments.planning.plan import make_plan
from fedgap.experiments.runtimes.worker import InProcessWorker
from fedgap.protocol.log.block_checksums import MESSAGES_FILE
from fedgap.protocol.rounds.messages import BlockFailure
from fedgap.server.flower import pipeline
from fedgap.server.flower.node_pool import NodeLostError
from fedgap.server.rounds import Job

NODE_COUNT = 2


class InProcessPool:
    """Implements the `NodePool` methods that the pipeline uses, and records its pipeline slots."""

    def __init__(self, plan, is_resident=True, max_round_trips=None):
        self.is_resident, self.max_round_trips = is_resident, max_round_trips
        self.nodes = [
            (
                StudyNode(plan.manifest.cells, plan.study_directory, {}, is_resident, "cpu"),
                RecordDict(),
            )
            for _ in range(NODE_COUNT)
        ]
        self.pipeline_slots, self.responses = [], []

    def send_requests(self, payloads, pipeline_slot):
        if len(self.responses) == self.max_round_trips:
            raise NodeLostError
        self.pipeline_slots.append(pipeline_slot)
        self.responses.append(
            [
                node.handle_requests(payloads[slot], slot, NODE_COUNT, pipeline_slot, state)
                for slot, (node, state) in enumerate(self.nodes)
            ]
        )
        return [len(self.responses) - 1]

    def receive_responses(self, message_ids):
        return self.responses[message_ids[0]]


@pytest.fixture(autouse=True)
def single_job_batches(monkeypatch):
    monkeypatch.setattr(pipeline, "split_into_batches", lambda jobs, *_: [[job] for job in jobs])


@pytest.fixture
def plan(make_small_study):
    """Three blocks, each with four round trips and four federations."""
    return make_plan(make_small_study())


def list_jobs(plan):
    return [Job(cell, block) for cell in plan.manifest.cells for block in cell.list_blocks()]


def run_pipeline(pool, plan, directory, report_progress=lambda _: None):
    runner = pipeline.Pipeline(pool, NODE_COUNT, directory, report_progress)
    return list(runner.run(list_jobs(plan)))


def read_message_logs(outcomes):
    return {outcome.block: (outcome.result / MESSAGES_FILE).read_bytes() for outcome in outcomes}


@pytest.mark.parametrize(
    ("is_resident", "expected_slots"), [(True, [0, 1] * 4 + [0] * 4), (False, [0] * 12)]
)
def test_only_resident_nodes_interleave_batches(plan, tmp_path, is_resident, expected_slots):
    pool = InProcessPool(plan, is_resident)
    outcomes = run_pipeline(pool, plan, tmp_path)
    assert pool.pipeline_slots == expected_slots
    expected = InProcessWorker(plan).execute_jobs(tmp_path, list_jobs(plan), lambda _: None)
    assert read_message_logs(outcomes) == read_message_logs(expected)


def test_batches_over_the_memory_budget_run_sequentially(plan, tmp_path, monkeypatch):
    monkeypatch.setattr(pipeline, "MEMORY_BUDGET_BYTES", 1)
    pool, progress_values = InProcessPool(plan), []
    run_pipeline(pool, plan, tmp_path, progress_values.append)
    assert pool.pipeline_slots == [0] * 12
    assert progress_values == [1, 2, 3, 0] * 3


def test_unstarted_batches_of_a_failed_cell_are_skipped(make_small_study, tmp_path):
    plan = make_plan(make_small_study() | {"sweep": {"client.lr": [1e6, 0.05]}})
    outcomes = run_pipeline(InProcessPool(plan, is_resident=False), plan, tmp_path)
    assert [outcome.cell for outcome in outcomes] == [0, 1, 1, 1]
    failures = [isinstance(outcome.result, BlockFailure) for outcome in outcomes]
    assert failures == [True, False, False, False]


def test_node_loss_discards_the_logs_of_pending_batches(plan, tmp_path):
    with pytest.raises(NodeLostError):
        run_pipeline(InProcessPool(plan, max_round_trips=5), plan, tmp_path)
    assert not list(tmp_path.iterdir())
