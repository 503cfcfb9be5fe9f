"""Real models whose state is more than weights: masks, constants, statistics and infinities."""

import math
import random
import warnings

import numpy as np
import pytest
import torch
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import FedAvg
from sklearn.datasets import load_digits, load_iris
from sklearn.linear_model import LogisticRegression
from threadpoolctl import threadpool_limits
from torch import nn
from torch.nn.utils import parameters_to_vector, prune

import fedgap
from fedgap.analyzer.result import Analysis
from fedgap.flower import BudgetGrid, budget_mod
from fedgap.protocol.errors import BudgetError, DivergedError

PLAIN = "plain Flower"
IMAGES, LABELS = map(torch.tensor, load_digits(return_X_y=True))
IMAGES = IMAGES.float() / 16
RANDOM = np.random.default_rng(0)
WEIGHTS = RANDOM.normal(size=(100, 100)).astype(np.float32)


@pytest.fixture
def run_fedavg(create_grid, tmp_path_factory):
    """run_fedavg(build, x, y, bits): the server's model, and every model that a client received."""

    def run_fedavg(build, x, y, bits, *, steps=10, rounds=8, named=True, partitions=(0, 1, 2)):
        def to_array_record(model):
            state = model.state_dict()
            return ArrayRecord(state if named else [item.numpy() for item in state.values()])

        def load_model(arrays):
            model, values = build(), arrays.to_torch_state_dict().values()
            model.load_state_dict(dict(zip(model.state_dict(), values, strict=True)))
            return model

        def train(message, context):
            received_models.append(load_model(message.content["arrays"]).eval())
            model = load_model(message.content["arrays"])
            partition = context.node_config["partition-id"]
            optimizer = torch.optim.SGD(model.parameters(), 0.2)
            for _ in range(steps):
                optimizer.zero_grad()
                nn.functional.cross_entropy(
                    model(x[partition:900:3]), y[partition:900:3]
                ).backward()
                optimizer.step()
            content = {
                "arrays": to_array_record(model),
                "metrics": MetricRecord({"num-examples": 3 + partition}),
            }
            return Message(RecordDict(content), reply_to=message)

        client, received_models = ClientApp(mods=[] if bits == PLAIN else [budget_mod]), []
        client.train()(train)
        grid = create_grid(client, 3)
        for context, partition in zip(grid.contexts.values(), partitions, strict=True):
            context.node_config["partition-id"] = partition
        if bits != PLAIN:
            grid = BudgetGrid(grid, tmp_path_factory.mktemp("app"), bits)
        torch.manual_seed(0)
        random.seed(0)  # FedAvg shuffles the nodes, and rounding depends on their order
        strategy = FedAvg(fraction_evaluate=0, min_available_nodes=3)
        result = strategy.start(grid, to_array_record(build()), rounds)
        return load_model(result.arrays).eval(), received_models

    with threadpool_limits(1):  # threads only slow down such small models
        yield run_fedavg


def build_network(*first):
    return nn.Sequential(*first, nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10))


def compute_accuracy(model, x=IMAGES):
    return (model(x[900:]).argmax(1) == LABELS[900:]).float().mean().item()


class NextToken(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.head = nn.Embedding(8, 16), nn.Linear(16, 8)
        self.scores = nn.Parameter(torch.randn(24, 24))
        self.register_buffer("causal", torch.ones(24, 24).tril())

    def forward(self, ids):
        weights = self.scores.masked_fill(self.causal == 0, -torch.inf).softmax(-1)
        return self.head(weights @ self.tokens(ids)).mT


def test_a_causal_mask_keeps_the_next_token_hidden(run_fedavg):
    ids = torch.randint(8, (1500, 25), generator=torch.Generator().manual_seed(0))
    x, y = ids[:, :-1], ids[:, 1:]
    _, received_models = run_fedavg(NextToken, x, y, 1, steps=3)
    assert all(torch.equal(model.causal, NextToken().causal) for model in received_models)
    assert nn.functional.cross_entropy(received_models[-1](x[900:]), y[900:]) > math.log(8)


def test_pruning_mask_is_exact_or_budget_is_rejected(run_fedavg):
    def build_pruned_model():
        prune.random_unstructured((model := build_network())[0], "weight", 0.5)
        return model

    torch.manual_seed(0)
    mask = build_pruned_model()[0].weight_mask
    assert all(
        torch.equal(m[0].weight_mask, mask)
        for m in run_fedavg(build_pruned_model, IMAGES, LABELS, 1)[1]
    )
    with pytest.raises(BudgetError, match=r"'0\.weight_mask' is the largest that must be exact"):
        run_fedavg(build_pruned_model, IMAGES, LABELS, 0.25)


@pytest.mark.parametrize("named", [True, False])
@pytest.mark.parametrize("offset", [0, 20])
def test_multiscale_running_statistics_preserve_accuracy(run_fedavg, named, offset):
    x = (IMAGES + offset) * torch.logspace(-2, 3, 64)
    model, received_models = run_fedavg(
        lambda: build_network(nn.BatchNorm1d(64)), x, LABELS, 2, steps=15, named=named
    )
    accuracies = compute_accuracy(model, x), compute_accuracy(received_models[-1], x)
    model[0].running_mean, model[0].running_var = x[:900].mean(0), x[:900].var(0)
    assert accuracies[0] > compute_accuracy(model, x) - 0.01 > 0.9
    assert accuracies[1] > 0.9


@pytest.mark.filterwarnings("ignore")
def test_observers_that_start_at_infinity(run_fedavg):
    from torch.ao import quantization

    def build_qat_model():
        model = build_network(quantization.QuantStub())
        model.qconfig = quantization.default_qat_qconfig
        return quantization.prepare_qat(model)

    plain, free, tight = (
        run_fedavg(build_qat_model, IMAGES, LABELS, bits)[0] for bits in (PLAIN, None, 2)
    )
    assert compute_accuracy(free) == pytest.approx(compute_accuracy(plain), abs=0.002)
    assert compute_accuracy(tight) > compute_accuracy(plain) - 0.02 > 0.8


def test_the_result_does_not_depend_on_which_node_has_which_partition(run_fedavg):
    first, second = (
        parameters_to_vector(
            run_fedavg(build_network, IMAGES, LABELS, 2, partitions=item)[0].parameters()
        )
        for item in ((0, 1, 2), (2, 0, 1))
    )
    assert (first - second).abs().max() < 1e-6


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("bits", "min_accuracy"), [(2, 0.5), (5, 0.9)])
def test_a_logistic_regression_of_15_parameters_learns(create_federation, bits, min_accuracy):
    """Chance is 1/3. At 2 bits a parameter, a full message is three bytes."""
    x, y = load_iris(return_X_y=True)

    def fit_model(tensors, node):
        model = LogisticRegression(warm_start=True, max_iter=20)
        model.coef_, model.intercept_ = tensors["coef"], tensors["intercept"]
        model.fit(x[node::3], y[node::3])
        return {"coef": model.coef_, "intercept": model.intercept_}, {"num-examples": 50}

    app = create_federation(fit_model, 3, bits_per_parameter=bits)
    start = app.build_record({"coef": np.zeros((3, 4)), "intercept": np.zeros(3)})
    end = FedAvg(min_available_nodes=3, fraction_evaluate=0).start(app.grid, start, 25).arrays
    scores = x @ end["coef"].numpy().T + end["intercept"].numpy()
    assert np.mean(scores.argmax(1) == y) > min_accuracy
    assert "150 messages are in order and within budget" in fedgap.verify(app.output_directory)


def train_w(tensors, node):
    return tensors | {"w": tensors["w"] * 0.9}, {"num-examples": 3 + 2 * node}


def run_averaging_rounds(app, tensors, rounds):
    strategy = FedAvg(min_available_nodes=3, fraction_evaluate=0)
    end = strategy.start(app.grid, app.build_record(tensors), rounds).arrays
    return {key: array.numpy() for key, array in end.items()}


def test_small_or_regular_constants_are_exact_from_the_first_message(create_federation):
    steps = np.arange(40, dtype=np.float32)
    constants = {"scale": WEIGHTS[0, :8], "bias": (steps[:, None] - steps) / 7}
    app = create_federation(train_w, 3, bits_per_parameter=2)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        run_averaging_rounds(app, {"w": WEIGHTS} | constants, 6)
    assert all(
        np.array_equal(app.received_tensors[0][key], item) for key, item in constants.items()
    )


@pytest.mark.parametrize(("rows", "rounds"), [(3, 2), (100, 20)])
def test_frozen_weights_become_exact_and_delay_is_reported(create_federation, rows, rounds):
    app, frozen = create_federation(train_w, 3, bits_per_parameter=2), WEIGHTS.T[:rows].copy()
    with pytest.warns(UserWarning, match="approximation of them: 'frozen'"):
        end = run_averaging_rounds(app, {"w": WEIGHTS, "frozen": frozen}, rounds)
    assert np.array_equal(app.received_tensors[0]["frozen"], frozen)
    assert end["frozen"] == pytest.approx(frozen, rel=1e-6)
    assert any(
        "'frozen'" in note
        for note in Analysis.from_directory(app.output_directory)["cells"][0]["notes"]
    )


def test_changed_mask_and_constant_stay_exact(create_federation):
    app = create_federation(train_w, 1, bits_per_parameter=2)
    for kept, temperature in ((0, 1.0), (0, 1.0), (0.5, 0.999), (1.5, 0.5)):
        mask = (np.abs(WEIGHTS) > kept).astype(np.float32)
        app.exchange_tensors({"w": WEIGHTS, "mask": mask, "temperature": np.float32(temperature)})
        assert np.array_equal(app.received_tensors[0]["mask"], mask)
        assert app.received_tensors[0]["temperature"] == np.float32(temperature)


def test_lossless_uplink_excludes_downlink_error(create_federation):
    app = create_federation(
        lambda x, _: (x | {"w": x["w"] + 0.125}, {}), 1, downlink={"bits": 9000}
    )
    with pytest.warns(UserWarning, match="'frozen'"):
        (reply,) = app.exchange_tensors({"w": WEIGHTS, "frozen": WEIGHTS.T})
    assert reply["w"] == pytest.approx(WEIGHTS + 0.125, abs=1e-5)
    assert np.array_equal(reply["frozen"], WEIGHTS.T)


@pytest.mark.parametrize("bits", [None, 2])
def test_nonfinite_values_are_allowed_only_from_initial_model(create_federation, bits):
    start = {"w": WEIGHTS, "unset": np.array([np.nan, np.inf, -np.inf, 1.5], np.float32)}
    app = create_federation(train_w, 1, bits_per_parameter=bits)
    for _ in range(2):
        assert np.array_equal(
            app.exchange_tensors(start)[0]["unset"], start["unset"], equal_nan=True
        )
    with pytest.raises(DivergedError, match="server's tensor 'w' holds NaN"):
        app.exchange_tensors(start | {"w": WEIGHTS * np.nan})
