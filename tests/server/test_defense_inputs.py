"""Defenses on models with coded columns, edge fields, and outputs other than classes."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch

import gmlaas
from gmlaas.trials.hosting import local_transport
from gmlaas_server.defense_parts.storage import open_defense
from gmlaas_server.defenses import DEFENSES, build_defense
from gmlaas_server.defenses.guard.replay import ScoredRequests
from gmlaas_server.inference.predictor import load_predictor
from gmlaas_shared.backbones.network import Network, Spec
from gmlaas_shared.datasets import Dataset
from gmlaas_shared.datasets.traffic import RealTraffic
from gmlaas_shared.errors import Invalid, Unsupported
from gmlaas_shared.graphs.tensors import Graph
from gmlaas_shared.models.folder import save_model
from gmlaas_shared.query import Query

CODES, EDGE_CODES = (5, 12, 12, 12), (4, 0)


def tree(random):
    """A node's codes follow from its degree and one draw, and an edge's fields from its ends."""
    size = random.integers(8, 16)
    children = np.arange(1, size)
    parents = random.integers(np.maximum(children - 3, 0), children)
    edges = np.hstack([[parents, children], [children, parents]])
    degrees, draws = np.bincount(edges[0]), random.integers(3, size=size)
    element = 3 * (degrees - 1) + draws
    x = np.column_stack([degrees, element, 5 * element % 12, 7 * element % 12]).astype("f4")
    bonds = draws[edges].max(0)
    return Query(
        x,
        edges,
        edge_attr=np.column_stack([bonds, 1 + bonds / 4]).astype("f4"),
        edge_weight=np.full(len(bonds), 0.5, "f4"),
        edge_type=bonds % 2,
        batch=np.zeros(size, "i8"),
    )


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """An untrained GINE's folder. Its labels are in hundreds, and some are missing."""

    @cache
    def make(task, kind):
        random = np.random.default_rng(0)
        graph = Graph.of(Query.join([tree(random) for _ in range(240 if task == "graph" else 50)]))
        graph = graph if task == "graph" else replace(graph, batch=None)
        values = torch.tensor(random.normal(0, 300, (graph.rows, 2)), dtype=torch.float32)
        y = {"values": values, "labels": (values > 0).float(), "classes": values.argmax(1)}[kind]
        if kind != "classes":
            y[:5], y[5:20, 0] = torch.nan, torch.nan
        splits = torch.arange(graph.rows).tensor_split([graph.rows - 80, graph.rows - 60])
        data = Dataset("trees", 2, graph, y, *splits, kind=kind, categories=CODES, edge_categories=EDGE_CODES)
        spec = Spec(task=task, arch="gine", features=4, classes=2, kind=kind, **data.schema.schema_fields())
        torch.manual_seed(0)
        network = Network(spec)
        network.standardise(values)
        folder = tmp_path_factory.mktemp(task) / kind
        save_model(folder, network, {"dataset": "trees"}, data.tensors())
        return folder

    return make


def real_requests(victim):
    return [RealTraffic(victim.data, 2).whole(row) for row in victim.data.test.tolist()]


@pytest.mark.parametrize(("task", "kind"), [("graph", "values"), ("node", "labels")])
def test_guard_flags_made_up_codes_and_edge_fields_but_not_a_few_gaps(model, task, kind):
    gmlaas.defend(folder := model(task, kind), "guard", device="cpu")
    guard = open_defense(folder, "guard", {}, victim := load_predictor(folder, "cpu"))
    real, random = real_requests(victim), np.random.default_rng(0)

    def is_flagged(name, change):
        queries = [replace(query, **{name: change(getattr(query, name)).astype("f4")}) for query in real]
        wealths = ScoredRequests(guard.detector, queries, b"s").highest_wealth(np.arange(len(real)))
        return (wealths >= np.log(guard.watch().thresholds)).any()

    assert not is_flagged("x", lambda x: x)
    assert not is_flagged("x", lambda x: x * (random.random(x.shape) > 0.03))
    assert not is_flagged("x", lambda x: x * [1, 1, 0, 1])
    assert not is_flagged("edge_weight", lambda weights: weights * random.uniform(0.9, 1.1, len(weights)))
    assert is_flagged("x", lambda x: random.integers(CODES, size=x.shape))
    assert is_flagged("edge_attr", lambda attr: random.integers(4, size=attr.shape))

    def prints(query):
        return guard.detector.judge([query], b"s")[0].items["prints"].tolist()

    assert prints(real[0]) != prints(replace(real[0], edge_attr=real[0].edge_attr[::-1] * [0, 1] + [3, 0]))
    assert prints(Query(real[0].x, batch=real[0].batch))  # with no edges, their fields may be left out


@pytest.mark.parametrize("name", DEFENSES)
def test_a_defense_answers_the_targets_of_a_query_with_edge_fields_or_refuses_the_model(model, name):
    folder, defense = model("node", "classes"), build_defense(name, {})

    def start():
        if defense.needs_fit:
            gmlaas.defend(folder, name, device="cpu")
        return local_transport(folder, defense=[name], output="probs", secret="fixed", device="cpu")

    if defense.plain_inputs_only:
        with pytest.raises(Unsupported, match=f"{name} .* this one takes edge_attr and edge_weight"):
            start()
        return
    query = real_requests(load_predictor(folder, "cpu"))[0]
    with start() as transport:
        whole = transport.send(query, "whole")[0]
        chosen = transport.send(replace(query, targets=np.array([2, 0, 2])), "targets")[0]
    np.testing.assert_allclose(chosen.probs, whole.probs[[2, 0, 2]], atol=1e-5)


@pytest.mark.parametrize(("kind", "output", "step"), [("values", "values", 10), ("labels", "probs", 0.1)])
def test_round_takes_steps_that_suit_the_outputs(model, kind, output, step):
    folder, answers = model("graph", kind), []
    query = Query.join(real_requests(load_predictor(folder, "cpu")))
    for defense in ([], ["round"]):
        with local_transport(folder, defense=defense, output="probs", device="cpu") as transport:
            answers.append(transport.send(query, "first")[0])
    true, served = (getattr(answer, output) for answer in answers)
    np.testing.assert_allclose(served, np.round(true / step) * step, atol=1e-5)
    assert kind == "values" or np.array_equal(answers[0].labels, answers[1].labels)


def test_validate_names_the_edge_value_that_is_out_of_range_and_leaves_codes_alone(model):
    victim = load_predictor(folder := model("node", "classes"), "cpu")
    validate, query = open_defense(folder, "validate", {}, victim), real_requests(victim)[0]
    validate.check(replace(query, edge_attr=query.edge_attr * [0, 1] + [3, 0]))  # a code that no edge has
    with pytest.raises(Invalid, match=r"edge_attr\[0\]\[1\] is 9.0, outside the feature range 0 to 2"):
        validate.check(replace(query, edge_attr=query.edge_attr * 0 + [0, 9]))
    with pytest.raises(Invalid, match=r"edge_weight\[0\] is -0.5, outside the weight range 0 to 1"):
        validate.check(replace(query, edge_weight=-query.edge_weight))
