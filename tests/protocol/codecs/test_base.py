"""The `Codec` wrapper, tested mostly through plug-in codecs."""

import re
import sys
from pathlib import Path

import numpy as np
import pytest

from fedgap.protocol.codecs import check_budget, codec
from fedgap.protocol.errors import BudgetError, DamageError, InputError

CODECS_PAGE = Path(__file__).parents[3] / "docs" / "codecs.md"
FIXED_CODEC_SOURCE = """
import numpy as np

class Fixed:
    def __init__(self, dimension, bits, unbiased, payload=(0,), decoded=(0.0,), length=None):
        self.payload, self.decoded, self.length = payload, decoded, length or bits
    def encode(self, vectors, seeds):
        return np.tile(np.uint8(self.payload), (len(vectors), 1))
    def decode(self, payloads, seeds):
        return np.tile(self.decoded, (len(payloads), 1))
"""


@pytest.fixture
def install_module(tmp_path, monkeypatch):
    """install_module(source): make it the module `my_codecs`."""
    monkeypatch.syspath_prepend(tmp_path)
    yield (tmp_path / "my_codecs.py").write_text
    sys.modules.pop("my_codecs", None)


def test_the_example_in_the_docs_works(install_module, measure_bias):
    module, usage = re.findall(
        r"```python\n(.*?)```", CODECS_PAGE.read_text().split("## Your own")[1], re.S
    )
    install_module(module)
    namespace = {}
    exec(usage, namespace)
    assert namespace["link"].length == 3
    assert measure_bias(namespace["link"], [0.5, -1, 2]) < 0.01
    with pytest.raises(BudgetError, match="least that works is 3 bits"):
        codec("my_codecs:Coin", 3, 2)


@pytest.mark.parametrize(
    ("bits", "valid_payload", "oversized_payload"),
    [(3, [0xE0], [0xF0]), (8, [0xFF], [0xFF, 0]), (15, [1, 2], [0, 1])],
)
def test_one_bit_over_budget_is_rejected_by_encode_and_decode(
    install_module, bits, valid_payload, oversized_payload
):
    install_module(FIXED_CODEC_SOURCE)
    vector_codec = codec("my_codecs:Fixed", 1, bits, payload=valid_payload)
    assert vector_codec.encode([[0]], [0]).tolist() == [valid_payload]
    check_budget(np.uint8([valid_payload]), bits, "client 2")
    with pytest.raises(BudgetError, match=f"^client 2: .* budget of {bits} bits"):
        check_budget(np.uint8([oversized_payload]), bits, "client 2")
    with pytest.raises(BudgetError, match=f"budget of {bits} bits"):
        codec("my_codecs:Fixed", 1, bits, payload=oversized_payload).encode([[0]], [0])
    with pytest.raises(BudgetError, match=f"budget of {bits} bits"):
        vector_codec.decode(np.uint8([oversized_payload]), [0])


def test_declared_length_is_enforced_and_default_is_biased(install_module):
    install_module(FIXED_CODEC_SOURCE)
    vector_codec = codec("my_codecs:Fixed", 1, 20, length=2, payload=[0xC0])
    assert vector_codec.encode([[0]], [0]).tolist() == [[0xC0, 0, 0]]
    assert not vector_codec.unbiased
    for payload in ([0xE0], [0, 0x80]):
        with pytest.raises(BudgetError, match="of 2 bits"):
            codec("my_codecs:Fixed", 1, 20, length=2, payload=payload).encode([[0]], [0])


def test_invalid_decoder_output_is_rejected(install_module):
    install_module(FIXED_CODEC_SOURCE)
    with pytest.raises(DamageError, match="message 0 decodes to NaN"):
        codec("my_codecs:Fixed", 1, 8, decoded=[np.nan]).decode(np.uint8([[0]]), [0])
    with pytest.raises(InputError, match=r"shape \(1, 2\), not \(1, 1\)"):
        codec("my_codecs:Fixed", 1, 8, decoded=[0, 0]).decode(np.uint8([[0]]), [0])


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        (("topk", 4, 99), {}, "uplink.codec: there is no 'topk'. Did you mean 'top-k'"),
        (("auto", 4, 8), {"bond": 1}, "uplink.bond: unknown key. Did you mean 'bound'"),
        (("auto", 4, 8), {"bitz": 1, "sibling_keys": ["bits"]}, "Did you mean 'bits'"),
        (("auto", 4, 8), {"bound": -1}, "uplink: `bound` should be a number"),
        (("sign", 4, 8), {"scale": "big"}, "uplink: `scale` should be a number"),
        (("auto", 0, 8), {}, "dimension should be a positive integer"),
        (("auto", 4, 2.5), {}, "bits should be a positive integer"),
    ],
)
def test_invalid_setting_is_named_in_error(arguments, options, message):
    with pytest.raises(InputError, match=message):
        codec(*arguments, section="uplink", **options)


def test_invalid_arrays_are_rejected():
    vector_codec = codec("auto", 4, 20)
    with pytest.raises(InputError, match=r"shape \(B, 4\), not \(4,\)"):
        vector_codec.encode(np.ones(4), [0])
    with pytest.raises(InputError, match=r"seeds should have shape \(2,\)"):
        vector_codec.encode(np.ones((2, 4)), [0])
    with pytest.raises(DamageError, match="2 of its 3 bytes"):
        vector_codec.decode(np.uint8([[0, 0]]), [0])
    with pytest.raises(InputError, match="uint8"):
        vector_codec.decode(np.zeros((1, 3)), [0])
