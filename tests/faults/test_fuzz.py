"""Generated requests never get a 5xx. FUZZ=50 makes the run fifty times as long."""

import os
from collections import Counter

import numpy as np
import orjson
import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from schemathesis import GenerationMode
from tests.faults.processes import ADMIN_KEY

from gmlaas_shared.protocol import codec
from gmlaas_shared.query import INPUTS, Query


def seeded(examples):
    examples *= int(os.environ.get("FUZZ", 1))
    patient = {"deadline": None, "suppress_health_check": list(HealthCheck)}
    return settings(max_examples=examples, derandomize=True, phases=[Phase.generate], **patient)


@pytest.fixture(scope="module")
def server(launch_for_module, victim, link_victim, graph_victim):
    models = [f"--model={model}" for model in (victim, link_victim, graph_victim)]
    server = launch_for_module(*models, "--rate=off", "--output=probs", GMLAAS_DEFENSE="flip,prada,dawn")
    yield server
    assert "Traceback" not in server.log


def statuses(server, operation, key, names):
    """Of the operation's examples, and of cases that follow or break its schema."""
    seen = set()

    def send(case, exists):
        if exists:
            case.path_parameters = {name: names[name] for name in case.path_parameters}
        reply = case.call(base_url=server.url, headers={"Authorization": f"Bearer {key}"})
        assert reply.status_code < 500 and reply.status_code != 401, reply.text
        seen.add(reply.status_code)

    for example in operation.get_strategies_from_examples():
        seeded(1)(given(example, st.just(True))(send))()
    cases = st.one_of([operation.as_strategy(generation_mode=mode) for mode in GenerationMode])
    seeded(60 if operation.body else 8)(given(cases, st.booleans())(send))()
    return seen


def test_schemathesis_on_every_operation(server):
    schema = schemathesis.openapi.from_dict(server.admin.get("/openapi.json").json())
    schema.config.generation.update(with_security_parameters=False)  # it would break the key too
    names = {"name": "digits", "key_id": server.client().get("/v1/usage").json()["id"]}
    operations, key = [found.ok() for found in schema.get_all_operations()], server.new_key()
    assert len(operations) >= 16
    for operation in operations:
        for_admin = operation.definition.raw.get("security") == [{"admin key": []}]
        assert statuses(server, operation, ADMIN_KEY if for_admin else key, names) & {200, 201}, (
            operation.label
        )


@st.composite
def queries(draw, card):
    """Valid, but odd: loops, repeated edges, lone nodes, and features up to the largest allowed."""
    hosted = card["task"] != "graph" and draw(st.booleans())
    nodes = card["hosted_nodes"] if hosted else draw(st.integers(1, 6))
    ends, count = st.integers(0, nodes - 1), draw(st.integers(1, 4))
    arrays = {}
    if not hosted:
        arrays["x"] = draw(
            hnp.arrays("<f4", (nodes, card["features"]), elements=st.floats(-1e6, 1e6, width=32))
        )
        arrays["edge_index"] = draw(hnp.arrays("<i8", (2, draw(st.integers(0, 8))), elements=ends))
    if card["task"] == "graph":
        batch = arrays["batch"] = np.arange(nodes) // count
        arrays["edge_index"] = arrays["edge_index"][:, np.equal(*batch[arrays["edge_index"]])]
    elif card["task"] == "link":
        arrays["pairs"] = draw(hnp.arrays("<i8", (2, count), elements=ends))
    elif hosted:
        arrays["nodes"] = draw(hnp.arrays("<i8", count, elements=ends))
    return arrays


TENSORS = hnp.arrays(st.sampled_from([*codec.DTYPES.values()]), hnp.array_shapes(min_dims=0, min_side=0))
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**63), 2**64 - 1) | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=2),
    max_leaves=5,
)
FIELDS = ["id", "inputs", "outputs", "parameters", "name", "shape", "datatype", "data", "binary_data_size"]


def spliced(draw, body, within):
    at, syntax = draw(st.integers(0, within)), st.text('[]{},:"-.e09 \\', max_size=4).map(str.encode)
    return body[:at] + draw(st.binary(max_size=8) | syntax) + body[at + draw(st.integers(0, 8)) :]


def damaged(draw, arrays, binary):
    """A message with a wrong tensor, field, byte or header."""
    kind, document = draw(st.sampled_from(["tensor", "field", "bytes", "header"])), {"parameters": {}}
    if kind == "tensor":
        arrays = arrays | {draw(st.sampled_from([*INPUTS])): draw(TENSORS)}
    body, headers = codec.encode(document, "inputs", arrays, binary)
    length = int(headers.get(codec.HEADER_LENGTH, len(body)))
    if kind == "field":
        entry = (document := orjson.loads(body[:length]))["inputs"][-1]
        part = draw(st.sampled_from([document, entry, entry.get("parameters", entry)]))
        part[draw(st.sampled_from(FIELDS))] = draw(VALUES)
        body = (head := orjson.dumps(document)) + body[length:]
        headers[codec.HEADER_LENGTH] = str(len(head))
    elif kind == "bytes":
        body = spliced(draw, body, draw(st.sampled_from([length, len(body)])))
    elif kind == "header":
        odd = st.sampled_from([b"", b"1e3", b"0x10", b"\xb2", b"9" * 5000, "٣".encode()])
        headers[codec.HEADER_LENGTH] = draw(odd | st.integers(-1, 2 * length).map(str))
    return body, headers


@pytest.mark.parametrize("model", ["digits", "links", "graphs"])
def test_odd_tensors_are_answered_and_damaged_ones_refused_for_free(server, model):
    client, outcomes = server.client(), Counter()
    card = client.get(f"/v1/models/{model}").json()
    predict, infer = f"/v1/models/{model}/predict", f"/v2/models/{model}/infer"

    @seeded(60)
    @given(queries(card), st.sets(st.sampled_from([*INPUTS])), st.data())
    def send(arrays, binary, data):
        body, headers = codec.encode({"parameters": {"binary_data_output": True}}, "inputs", arrays, binary)
        reply = client.post(infer, content=body, headers=headers).raise_for_status()
        _, answer = codec.decode(reply.content, reply.headers[codec.HEADER_LENGTH], "outputs")
        assert answer["probs"].shape == (Query(**arrays).rows, card["classes"])
        np.testing.assert_allclose(answer["probs"].sum(1), 1, 1e-4)
        text = orjson.dumps({name: array.tolist() for name, array in arrays.items()})
        assert len(client.post(predict, content=text).json()["labels"]) == len(answer["labels"])
        outcomes["rows"] += 2 * len(answer["labels"])

        sent = [(infer, *damaged(data.draw, arrays, binary)) for _ in range(2)]
        for path, body, headers in [*sent, (predict, spliced(data.draw, text, len(text)), {})]:
            reply = client.post(path, content=body, headers=headers)
            assert reply.status_code in (200, 413, 422), reply.text
            outcomes[reply.status_code] += 1
            if reply.is_success:
                length = reply.headers.get(codec.HEADER_LENGTH)
                answer = (
                    reply.json() if path == predict else codec.decode(reply.content, length, "outputs")[1]
                )
                outcomes["rows"] += len(answer["labels"])

    send()
    assert client.spent() == outcomes["rows"] and outcomes[422] > outcomes[200] > 0
