"""fedgap's ServerApp and ClientApp under plain `flwr run`."""

import pytest

import fedgap
from fedgap.experiments.deployment import APP


@pytest.mark.slow
@pytest.mark.parametrize("supernodes", [2, 0], ids=["stock SuperNodes", "simulation engine"])
def test_flwr_run_matches_local_digest(stock, study, compute_local_digests, tmp_path, supernodes):
    stock.deploy(supernodes)
    config = f"study='{study}' out='{tmp_path}/out' nodes=2 set='rounds=2; seed=3'"
    engine = (
        []
        if supernodes
        else ["--federation-config", "num-supernodes=2 client-resources-num-cpus=1"]
    )
    output = stock.run("flwr", "run", APP, "here", "--stream", "--run-config", config, *engine)
    (digest,) = compute_local_digests(study, {"rounds": 2, "seed": 3})
    assert digest in output
    assert fedgap.analyze(tmp_path / "out")["cells"][0]["digest"] == digest
