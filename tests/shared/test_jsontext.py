"""Long arrays, read in pieces, against Python's own parser."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gmlaas_shared.errors import Invalid, Refusal, TooLarge
from gmlaas_shared.protocol import jsontext
from gmlaas_shared.protocol.jsontext import parse_object, to_array

FLOAT = np.dtype("f4")


@pytest.fixture(scope="module", autouse=True)
def short_pieces():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jsontext, "LONG", 4)
        patch.setattr(jsontext, "PIECE", 48)
        yield


def read(text, dtype=FLOAT):
    return to_array("x", parse_object(text.encode())["x"], dtype)


@pytest.mark.parametrize("indent", [None, 1])
@pytest.mark.parametrize("dtype", ["f4", "f8", "i4", "i8"])
@pytest.mark.parametrize("shape", [(0,), (1,), (200,), (3, 0), (1, 1), (90, 1), (2, 90), (30, 7)])
def test_any_shape_is_read_exactly(shape, dtype, indent):
    sent = np.random.default_rng(0).normal(0, 1000, shape).astype(dtype)
    document = {"id": 'a": [1, 2, 3] \\', "x": sent.tolist(), "more": [{"shape": [1, 2, 3]}]}
    text = json.dumps(document, indent=indent)
    np.testing.assert_array_equal(read(text, sent.dtype), sent, strict=True)
    assert parse_object(text.encode())["id"] == document["id"]


@settings(derandomize=True, max_examples=400, deadline=None, database=None)
@given(st.booleans(), st.integers(0, 119), st.integers(0, 3), st.text('[],1.e-t"{} ', max_size=3))
def test_a_damaged_array_is_refused_unless_it_is_still_a_tensor(nested, at, lost, added):
    whole = json.dumps(np.arange(30).reshape((10, 3) if nested else -1).tolist())
    array = whole[:at] + added + whole[at + lost :]
    try:
        expected = np.array(json.loads(array))
        assert expected.dtype.kind in "if" and expected.ndim in (1, 2)
    except (ValueError, AssertionError):
        with pytest.raises(Refusal):
            read(f'{{"x": {array}}}')
    else:
        np.testing.assert_array_equal(read(f'{{"x": {array}}}'), expected.astype(FLOAT), strict=True)


@pytest.mark.parametrize(
    ("array", "cause"),
    [
        ("[0.5, true]", "only numbers, not .*true"),
        ("[[0.5], [null]]", "null"),
        ("[0.5, NaN]", "NaN"),
        ("[[1, 2], [3, 4], [5]]", "ragged: row 2"),
        ("[[1, 2], [3], [4, 5, 6]]", "ragged: row 1"),
        ("[[1], []]", "rows of one length"),
        ("[[[1], [2]], [[3], [4]]]", "two deep"),
        ("[1" + " " * 100 + "]", "only numbers"),
        ("[1, 2, 3], " + '"y": NaN', "not valid JSON"),
        ("[1, 2, 3], " + '"y": ' + '{"a":' * 1030 + "1" + "}" * 1030, "depth limit"),
    ],
    ids=lambda value: value[:24],
)
def test_the_cause_is_named(array, cause):
    with pytest.raises(Invalid, match=cause):
        read(f'{{"x": {array}}}')


def test_an_id_too_large_for_its_type_does_not_wrap():
    with pytest.raises(Invalid, match="INT32"):
        read(f'{{"x": [1, {2**32}]}}', np.dtype("i4"))


def test_only_numbers_may_be_many():
    with pytest.raises(TooLarge, match="besides lists of numbers"):
        parse_object(json.dumps({"x": [{}] * 20_000}).encode())
