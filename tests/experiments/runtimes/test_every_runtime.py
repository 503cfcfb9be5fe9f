"""Personal layers, privacy, dropout and a sample of clients give one digest on every runtime."""

import pytest

MODULE = """
from torch import nn

class Net(nn.Module):
    def __init__(self, features):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(features, 4), nn.BatchNorm1d(4), nn.Softplus())
        self.head = nn.Linear(4, 1)

    def forward(self, x):
        return self.head(self.body(x))
"""
STUDY = """
clients = 9
rounds = 4
replicates = {datasets = 4, block = 2}
data = {source = "linear", dimension = 6, samples = 8, pool = 16}
model.kind = "own_net:Net"
client = {lr = 0.01, steps = 2}
server.participation = 0.6
uplink = {bits_per_parameter = 8, codec = "fast"}
downlink = {bits_per_parameter = 8, codec = "fast"}
sweep.cells = [
    {name = "fedbn", model.private = ["body.1"], server.algorithm = "krum", server.dropout = 0.3},
    {name = "fedrep", model.private = ["head.*"], client.algorithm = "fedrep", log.clients = 2},
    {name = "ditto", client.algorithm = "ditto", downlink.to = "participants", log.clients = 4},
    {name = "trimmed", server.algorithm = "trimmed-mean", log.clients = 4},
    {name = "overflow", model.kind = "linear", server = {algorithm = "median", participation = 1}, \
client = {lr = 0.4, steps = 200}, data = {samples = [1, 200, 200, 200, 200, 200, 200, 200, 200], pool = 400}},
    {name = "private", privacy = {clip = 0.1, epsilon = 8, secret_sampling = true, noise_seed = 7}},
    {name = "secret", privacy = {clip = 0.1, epsilon = 8}},
]
"""


@pytest.mark.slow
@pytest.mark.parametrize("runtime", ["flower", "ray"])
def test_custom_module_matches_local_digests(
    runtime, namespace, read_digests, compute_local_digests, run_command, tmp_path
):
    (tmp_path / "own_net.py").write_text(MODULE)
    (study := tmp_path / "study.toml").write_text(STUDY)
    process = namespace.fedgap(runtime, study, tmp_path / "out", "--workers", 2)
    (*actual, secret_digest), (*expected, local_secret_digest) = (
        read_digests(process),
        compute_local_digests(study),
    )
    assert actual == expected
    assert secret_digest != local_secret_digest  # the replay checks it against its own secret
    verified = run_command("verify", tmp_path / "out", "--replay")
    assert verified.returncode == 0, verified.stderr
    assert "28 federations" in verified.stdout
