import numpy as np
import orjson
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from gmlaas_shared.errors import Invalid
from gmlaas_shared.protocol import codec

quick = settings(derandomize=True, max_examples=150, deadline=None, database=None)
shapes = hnp.array_shapes(min_dims=1, max_dims=2, min_side=0, max_side=4)
floats = hnp.arrays("<f4", shapes, elements=st.floats(allow_nan=False, allow_infinity=False, width=32))
tensors = st.dictionaries(st.sampled_from("abc"), floats | hnp.arrays("<i8", shapes))
anything = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-(2**63), 2**64 - 1)
    | st.floats()
    | st.sampled_from(["FP32", "INT64", "x"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.just("binary_data_size"), inner),
    max_leaves=6,
)


def decode(body, headers):
    return codec.decode(body, headers.get(codec.HEADER_LENGTH), "inputs")[1]


@quick
@given(tensors, st.sets(st.sampled_from("abc")))
def test_any_mix_of_json_and_binary_round_trips(sent, binary):
    received = decode(*codec.encode({}, "inputs", sent, binary))
    assert received.keys() == sent.keys()
    for name in sent:
        np.testing.assert_array_equal(received[name], sent[name], strict=True)


@quick
@given(st.sampled_from(["name", "datatype", "shape", "data", "parameters"]), anything)
def test_a_damaged_entry_is_refused_or_matches_its_shape(field, value):
    entry = {"name": "x", "datatype": "FP32", "shape": [1, 2], "data": [1, 2], field: value}
    try:
        (tensor,) = decode(orjson.dumps({"inputs": [entry]}), {}).values()
    except Invalid:
        return
    assert list(tensor.shape) == entry["shape"]


def test_every_truncation_and_any_surplus_is_refused():
    body, headers = codec.encode({}, "inputs", {"x": np.ones((2, 3), "f4"), "n": np.arange(2)}, "xn")
    for length in range(len(body)):
        with pytest.raises(Invalid, match="truncated"):
            decode(body[:length], headers)
    with pytest.raises(Invalid, match="1 bytes more"):
        decode(body + b"\0", headers)


def test_a_transposed_array_keeps_its_values():
    edges = np.arange(6).reshape(3, 2).T
    assert decode(*codec.encode({}, "inputs", {"e": edges}, "e"))["e"].tolist() == [[0, 2, 4], [1, 3, 5]]


@pytest.mark.parametrize("data", [[1.5], ["1"], [None], [True], [2**63], [1, [2]], [[[1]]]])
def test_ids_are_never_coerced(data):
    with pytest.raises(Invalid, match="nodes must hold only INT64 integers"):
        codec.from_lists("nodes", data, "INT64")
