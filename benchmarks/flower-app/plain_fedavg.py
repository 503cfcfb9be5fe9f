"""The reference job as an ordinary Flower app."""

import time
from functools import cache
from pathlib import Path

import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg

client = ClientApp()
server = ServerApp()


@cache
def _load_job(directory: str) -> dict:
    torch.set_num_threads(1)
    return torch.load(Path(directory, "job.pt"), weights_only=False)


@client.train()
def train(message: Message, context: Context) -> Message:
    job = _load_job(context.run_config["directory"])
    network, (features, targets) = job["network"], job["sets"][context.node_config["partition-id"]]
    network.load_state_dict(message.content["arrays"].to_torch_state_dict())
    optimizer = torch.optim.SGD(network.parameters(), job["lr"])
    for _ in range(job["steps"]):
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(network(features), targets).backward()
        optimizer.step()
    records = {
        "arrays": ArrayRecord(network.state_dict()),
        "metrics": MetricRecord({"num-examples": len(targets)}),
    }
    return Message(RecordDict(records), reply_to=message)


@server.main()
def main(grid: Grid, context: Context) -> None:
    """Times only the last of its repeats, and so none of the start-up."""
    job = _load_job(context.run_config["directory"])
    nodes, start = len(job["sets"]), ArrayRecord(job["network"].state_dict())
    while len(list(grid.get_node_ids())) < nodes:
        time.sleep(0.5)
    for _ in range(job["repeats"]):
        start_time = time.perf_counter()
        strategy = FedAvg(fraction_evaluate=0, min_train_nodes=nodes, min_available_nodes=nodes)
        final = strategy.start(grid, start, job["rounds"]).arrays.to_torch_state_dict()
    torch.save(
        (time.perf_counter() - start_time, final),
        Path(context.run_config["directory"], "result.pt"),
    )
