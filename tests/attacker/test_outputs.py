"""Which output of another server is taken for the answer."""

from contextlib import closing, contextmanager

import numpy as np
import pytest
from tests.deployments.upstream import message
from tests.faults.standin import listening, reply

import gmlaas
from gmlaas_attacker.transports.http import Hints, HttpTransport
from gmlaas_shared.protocol.connection import Connection
from gmlaas_shared.query import Query

RIGHT, WRONG = np.array([[0.25, 0.5, 0.25], [0.75, 0.125, 0.125]], "f4"), np.eye(3, dtype="f4")[[2, 2]]
CLASSES, OTHER = np.array([1, 0]), np.array([2, 2])


@contextmanager
def serving(outputs, binary=False):
    documents = {"/v2": {}, "/v2/models/m": {"inputs": [{"name": "x", "shape": [-1, 2]}]}}

    def respond(request):
        if request.method == "POST":
            return message(outputs, binary)
        return reply(documents[request.path]) if request.path in documents else reply({}, 404)

    with listening(respond) as server:
        yield server.url


def answer(outputs, binary=False, named=None):
    with serving(outputs, binary) as url, closing(Connection(url, None)) as link:
        transport = HttpTransport(link, "m", Hints(3, (0, 1), output=named))
        return transport.send(Query(np.zeros((2, 2), "f4")), "k")[0]


@pytest.mark.parametrize("binary", [False, True])
@pytest.mark.parametrize(
    "outputs",
    [
        {"embedding": WRONG, "logits": np.log(RIGHT)},
        {"aux_logits": WRONG, "Scores__1": RIGHT},
        {"logits": 2 * np.log(RIGHT), "probabilities": RIGHT},
        {"node_ids": OTHER + 5, "out": RIGHT},
        {"labels": CLASSES, "out": RIGHT},
        {"names": np.array(["ash", "elm"]), "attention": np.ones((2, 2, 2), "f4"), "out": RIGHT.astype("f2")},
    ],
    ids=",".join,
)
def test_scores_are_found_among_other_outputs(outputs, binary):
    found = answer(outputs, binary)
    assert found.labels.tolist() == [1, 0]
    np.testing.assert_allclose(found.probs, RIGHT, atol=1e-6)


@pytest.mark.parametrize(
    "outputs", [{"out": CLASSES.astype("u1")}, {"degree": OTHER, "predictions": CLASSES}]
)
def test_labels_are_found_under_other_names(outputs):
    found = answer(outputs, binary=True)
    assert (found.labels.tolist(), found.probs) == ([1, 0], None)


@pytest.mark.parametrize(
    "outputs",
    [
        {"output__0": WRONG, "output__1": RIGHT},
        {"scores": WRONG, "logits": RIGHT},
        {"a": OTHER, "b": CLASSES},
        {"classes": OTHER, "predictions": CLASSES},
        {"embedding": WRONG, "labels": CLASSES},
        {"embedding": WRONG, "pred": CLASSES},
        {"embedding": WRONG, "y": CLASSES.astype("u1")},
    ],
    ids=",".join,
)
def test_a_doubt_is_an_error_until_the_output_is_named(outputs):
    wrong, right = outputs
    with pytest.raises(gmlaas.GmlaasError, match=f"choose with --output: (?=.*{wrong})(?=.*{right})"):
        answer(outputs)
    assert answer(outputs, named=right).labels.tolist() == [1, 0]
    with pytest.raises(gmlaas.GmlaasError, match=f"no numeric output 'typo'; .* {wrong}, {right}"):
        answer(outputs, named="typo")


def test_the_same_command_works_once_it_names_the_output(tmp_path):
    plan = {"model": "m", "classes": 3, "feature_range": (0, 1), "method": "random-graph", "budget": 2}
    with serving({"a": WRONG, "b": RIGHT}) as url:
        with pytest.raises(gmlaas.GmlaasError, match="choose with --output: a, b"):
            gmlaas.attack(url, out=tmp_path / "run", quiet=True, **plan)
        assert gmlaas.attack(url, out=tmp_path / "run", quiet=True, output="b", **plan).status == "finished"
