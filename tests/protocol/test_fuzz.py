"""Fuzz tests: any study or message either parses or raises a fedgap error."""

import datetime
import random
import re
from contextlib import suppress

import numpy as np
import pytest

from fedgap import InputError, Study
from fedgap.client.algorithms import ALGORITHMS
from fedgap.client.models import MODELS
from fedgap.client.sources import SOURCES
from fedgap.experiments import examples
from fedgap.experiments.planning.plan import make_plan
from fedgap.protocol.config.components import get_config_keys, resolve_factory
from fedgap.protocol.config.settings import parse_settings
from fedgap.protocol.config.study import TABLE_CLASSES
from fedgap.protocol.errors import BudgetError, DamageError
from fedgap.protocol.rounds import wire
from fedgap.protocol.rounds.blocks import Block
from fedgap.protocol.rounds.messages import (
    BlockFailure,
    ClientReport,
    Messages,
    RiskKey,
    RoundRequest,
)
from fedgap.server.aggregators import AGGREGATORS

EDGE_VALUES = [
    *(True, 0, -1, 10**9, 10**15, 2**63, 10**300, 10**400, 1e308, -1e308, 1e-320, np.nan, np.inf),
    *("", "x" * 300, "a\0b", "\udcff", ":", "os:", ".x:y", datetime.date(2020, 1, 1)),
    *([], [[]], [True] * 3, [10**15] * 3, [10**15] * 30, [1e308] * 3, [{}], {}, {"a": {"b": 1}}),
]
COMPONENTS = [
    ("data.source", SOURCES, "gaussian", {"model.kind": "mean"}),
    ("data.source", SOURCES, "low-dim", {}),
    ("model.kind", MODELS, "mlp", {}),
    ("client.algorithm", ALGORITHMS, "fedprox", {}),
    ("server.algorithm", AGGREGATORS, "fedadam", {}),
]


def iter_study_keys():
    """Yield every dotted key, the settings under which it exists, and its field."""
    for section, table in {"": Study, **TABLE_CLASSES}.items():
        for key, field in zip(get_config_keys(table), table.model_fields.values(), strict=True):
            yield f"{section}.{key}".lstrip("."), {}, field
    for selector_key, registry, name, sibling_settings in COMPONENTS:
        for key, field in resolve_factory(name, registry, selector_key).model_fields.items():
            yield (
                f"{selector_key.partition('.')[0]}.{key}",
                {selector_key: name, **sibling_settings},
                field,
            )


def test_any_value_of_any_key_is_accepted_or_raises_input_error(make_small_study):
    outcomes = []
    for key, settings, _ in iter_study_keys():
        for value in EDGE_VALUES:
            try:
                outcomes.append(bool(make_plan(make_small_study(settings), {key: value})))
            except InputError as error:
                assert len(str(error)) < 1000
                outcomes.append(False)
    assert 50 < sum(outcomes) < len(outcomes) / 4


def test_booleans_are_rejected_for_numeric_keys(make_small_study):
    numeric = [
        item for item in iter_study_keys() if re.search(r"\b(int|float)\b", str(item[2].annotation))
    ]
    assert len(numeric) > 40
    for key, settings, _ in numeric:
        for value in (True, np.False_, [True] * 3):
            with pytest.raises(InputError):
                make_plan(make_small_study(settings), {key: value})
    with pytest.raises(InputError, match="clients: should be a number, not true or false"):
        make_plan(make_small_study(), {"clients": True})
    with pytest.raises(ValueError, match="not true or false"):
        Study(**make_small_study({"rounds": True}))


def mutate_bytes(content, generator, fragments):
    """Return `content` with a slice replaced by one of `fragments`, by a random byte, or by nothing."""
    start = generator.randrange(len(content))
    fragment = generator.choice([b"", generator.randbytes(1), *fragments])
    return content[:start] + fragment + content[start + generator.choice([0, 1, 1, 1, 4, 10_000]) :]


def test_mutated_study_file_parses_or_raises_input_error(tmp_path):
    generator, path, parsed_count = random.Random(0), tmp_path / "s.toml", 0
    fragments = [item.encode() for item in (*'[]{}".=#\n-09e', "true", "nan", "9" * 30, "[sweep]")]
    lines = examples.get_path("gaussian-mean").read_bytes().splitlines()
    content = b"\n".join(line.partition(b"#")[0].strip() for line in lines)
    for _ in range(300):
        path.write_bytes(mutate_bytes(content, generator, fragments))
        with suppress(InputError):
            parsed_count += bool(make_plan(path))
    assert 10 < parsed_count < 200


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed = " + "[" * 5000 + "]" * 5000, "nested more than 32 deep"),
        ("seed = " + "{a = " * 40 + "1" + "}" * 40, "nested more than 32 deep"),
        ("a." * 100_000 + "a = 1", "nested more than 32 deep"),
        ("[sweep" + ".a" * 50 + "]\nb = [1]", "nested more than 32 deep"),
        ("seed = " + "9" * 5000, "thousands of digits"),
        ("seed = 0x" + "f" * 5000, "seed: this number is too large"),
        ("1,2,3\n" * 1_000_000, "too long for a study"),
    ],
    ids=range(7),
)
def test_oversized_or_deeply_nested_study_file_is_rejected(tmp_path, text, message):
    (tmp_path / "s.toml").write_text(text)
    with pytest.raises(InputError, match=message):
        make_plan(tmp_path / "s.toml")


def test_deeply_nested_setting_is_rejected(make_small_study):
    for setting in ("seed=" + "[" * 5000, "client" + ".a" * 5000 + "=1"):
        with pytest.raises(InputError, match="nested more than 32 deep"):
            make_plan(make_small_study(), parse_settings([setting]))
    (cyclic_list := []).append(cyclic_list)
    with pytest.raises(InputError, match="nested more than 32 deep"):
        make_plan(make_small_study(), {"client.lr": cyclic_list})


def _build_packed_messages():
    messages = Messages(np.arange(3), np.zeros(3, int), np.full(3, 16), np.arange(6, dtype="u1"))
    risks = {RiskKey(3, "train", "loss"): np.ones((3, 4), "f4")}
    report = ClientReport(
        population_indices=np.zeros((3, 2), int),
        progress=np.ones((3, 2, 1)),
        models={"model": np.ones((3, 2, 5))},
        risks=risks,
        tables={"facts": {"row": np.arange(4)}},
    )
    return [
        (
            wire.unpack_requests,
            wire.pack_requests([RoundRequest(0, Block(0, 2, 1), 2, messages)], [range(3)]),
        ),
        (wire.unpack_responses, wire.pack_responses([messages, report, BlockFailure("diverged")])),
        (wire.unpack_error, wire.pack_error(BudgetError("one bit over"), "node 3")),
        (wire.unpack_error, wire.pack_error(OSError(28, "full"), "node 3")),
    ]


@pytest.mark.parametrize(("unpack", "content"), _build_packed_messages(), ids=range(4))
def test_mutated_message_parses_or_raises_damage_error(unpack, content):
    generator, rejected_count = random.Random(0), 0
    fragments = [item.encode() for item in (*'[]{}",-.09OUV', "null", "1e99", "9" * 30, "[" * 5000)]
    for _ in range(2000):
        mutated_content = mutate_bytes(content, generator, fragments)
        if (
            unpack is not wire.unpack_error and generator.random() < 0.7
        ):  # with the header's new length
            length = int.from_bytes(content[:8], "little") + len(mutated_content) - len(content)
            mutated_content = max(length, 0).to_bytes(8, "little") + mutated_content[8:]
        try:
            unpack(mutated_content)
        except DamageError:
            rejected_count += 1
    assert 500 < rejected_count < 2000
