"""The data and the network of the example `lora`: low-rank adapters (Hu et al., 2021)."""

import ast
import csv
import sysconfig
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from fedgap.protocol.errors import InputError

PRETRAINED = "sentence-transformers/all-MiniLM-L6-v2"
_TOPICS, _ROWS_PER_TOPIC = ("asyncio", "email", "logging", "unittest"), 80


def sentences(
    path: str | None = None, tokens: int = 16, pretrained: str = PRETRAINED
) -> tuple[Any, list[str]]:
    """Return token IDs [row, token], with 0 for padding, and the labels."""
    if path:
        with Path(path).open(encoding="utf-8-sig", newline="") as file:
            rows = [(row["text"], row["label"]) for row in csv.DictReader(file)]
    else:
        rows = [(text, topic) for topic in _TOPICS for text in _collect_docstrings(topic)]
    ids = _load_pretrained("AutoTokenizer", pretrained)(
        [text for text, _ in rows],
        padding=True,
        truncation=True,
        max_length=tokens,
        return_tensors="np",
    )
    return ids["input_ids"], [label for _, label in rows]


class LoraLinear(nn.Module):
    """A frozen layer plus a low-rank update that is initialized to 0."""

    def __init__(self, layer: nn.Linear, rank: int) -> None:
        super().__init__()
        self.layer = layer
        self.down = nn.Linear(layer.in_features, rank, bias=False)
        self.up = nn.Linear(rank, layer.out_features, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, hidden: Tensor) -> Tensor:
        adapted: Tensor = self.layer(hidden) + self.up(self.down(hidden))
        return adapted


class Classifier(nn.Module):
    """A frozen encoder with adapters on its last `layers`, and a linear head on its mean token."""

    def __init__(
        self, outputs: int, rank: int = 4, layers: int = 2, pretrained: str = PRETRAINED
    ) -> None:
        super().__init__()
        no_dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
        self.encoder = _load_pretrained("AutoModel", pretrained, **no_dropout).requires_grad_(False)
        for layer in [*self.encoder.encoder.layer][::-1][:layers]:
            attention = layer.attention.self
            attention.query = LoraLinear(attention.query, rank)
            attention.value = LoraLinear(attention.value, rank)
        self.head = nn.Linear(self.encoder.config.hidden_size, outputs)

    def forward(self, ids: Tensor) -> Tensor:
        attention_mask = ids > 0
        hidden = self.encoder(input_ids=ids, attention_mask=attention_mask).last_hidden_state
        logits: Tensor = self.head(
            (hidden * attention_mask[..., None]).sum(1) / attention_mask.sum(1, keepdim=True)
        )
        return logits


def _load_pretrained(class_name: str, pretrained: str, **options: Any) -> Any:
    """Load `pretrained` from a directory or the local Hugging Face cache."""
    try:
        import transformers

        transformers.logging.disable_progress_bar()
        return getattr(transformers, class_name).from_pretrained(
            pretrained, local_files_only=True, **options
        )
    except ImportError as error:
        raise InputError(
            "this example needs the package transformers: pip install transformers"
        ) from error
    except OSError as error:
        raise InputError(
            f"{pretrained} is not on this machine, and fedgap downloads nothing. Get it with: "
            f"hf download {pretrained}"
        ) from error


def _collect_docstrings(package: str) -> list[str]:
    """Return a sample of docstring summary lines from a standard-library `package`."""
    lines = sorted(
        {
            text.partition("\n")[0]
            for path in Path(sysconfig.get_path("stdlib"), package).glob("*.py")
            for node in ast.walk(ast.parse(path.read_bytes()))
            if isinstance(node, ast.FunctionDef | ast.ClassDef)
            and (text := ast.get_docstring(node))
        }
    )
    return lines[:: max(len(lines) // _ROWS_PER_TOPIC, 1)][:_ROWS_PER_TOPIC]
