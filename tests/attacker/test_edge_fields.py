"""Edge fields and the other kinds of answer, through both front doors and the client's splitting."""

import numpy as np
import pytest

from gmlaas_attacker.transports.splitting import join_answers, split_to_limits
from gmlaas_server.http.routes import v1, v2
from gmlaas_shared.card import Card, Limits
from gmlaas_shared.outputs import output_kind
from gmlaas_shared.protocol import codec
from gmlaas_shared.protocol.inputs import own_inputs
from gmlaas_shared.protocol.interface import Interface
from gmlaas_shared.query import Query, check

LIMITS = Limits(max_rows=2, max_nodes=4, max_edges=9, max_body_bytes=10**6, targets=True)
SCHEMA = {"features": 1, "feature_range": (0, 9), "edge_features": 2, "edge_weights": True, "edge_types": 3}
QUERY = Query(
    np.arange(6, dtype="f4")[:, None],
    np.array([[0, 2, 3, 5], [1, 1, 4, 4]]),
    edge_attr=np.arange(8, dtype="f4").reshape(4, 2) - 3,
    edge_weight=np.array([1, 2, 3, 4], "f4"),
    edge_type=np.array([0, 1, 2, 0]),
    targets=np.array([4, 1, 0, 2, 3]),
)


def logits(query):
    messages = query.edge_attr * query.edge_weight[:, None] + query.edge_type[:, None]
    sums = np.tile(query.x, 2) - 1.5
    np.add.at(sums, query.edges[1], messages)
    return sums[query.targets].astype("f4")


@pytest.mark.parametrize("kind", ["labels", "values"])
@pytest.mark.parametrize("binary", [True, False])
def test_a_split_query_gets_the_answer_of_the_whole(kind, binary):
    card = Card(name="m", task="node", kind=kind, classes=2, output="probs", limits=LIMITS, **SCHEMA)
    outputs, parts = output_kind(card), []
    interface = Interface(model="m", binary=binary, inputs=own_inputs(QUERY.arrays()))
    for rows, request in split_to_limits(QUERY, LIMITS):
        body, headers = interface.request(request)
        received, encode = v2.decode({name.encode(): headers[name].encode() for name in headers}, body, card)
        check(received, card)
        listed = str({name: array.tolist() for name, array in request.arrays().items()}).replace("'", '"')
        assert v1.decode({}, listed.encode(), card)[0].digest() == received.digest()
        body, headers = encode(outputs.answer(logits(received), "probs"))
        tensors = codec.decode(body, headers.get(codec.HEADER_LENGTH), "outputs")[1]
        parts.append((rows, outputs.received(tensors, len(rows), 2, True)))
    assert len(parts) == 3
    np.testing.assert_equal(join_answers(parts).arrays(), outputs.answer(logits(QUERY), "probs").arrays())
