"""Audits of models that are no plain classifiers in a folder of weights."""

import re

import numpy as np
import pytest
from tests.auditing.helpers import only, read_page
from tests.auditing.test_audit import QUICK
from tests.deployments.gcn import tensor
from tests.deployments.upstream import logits_of, standing_in

import gmlaas

NODES = 300


@pytest.mark.parametrize("kind", ["values", "labels"])
def test_a_model_with_edge_features_and_other_outputs(tmp_path, monkeypatch, kind):
    random = np.random.default_rng(0)
    x, edges = random.normal(size=(NODES, 4)), random.integers(NODES, size=(2, NODES))
    y = x[:, :2] if kind == "values" else (x[:, :2] > 0.5).astype(int)
    np.savez(tmp_path / "g.npz", x=x, y=y, edge_index=edges, edge_attr=random.random((NODES, 2)))
    gmlaas.train(tmp_path / "g.npz", out=tmp_path / "m", hidden=8, epochs=60)
    only(monkeypatch, "active", "real-data")
    options = QUICK | {"candidates": ["round"], "knowledge": "real data", "max_loss": 0.5}
    report = gmlaas.audit(tmp_path / "m", out=tmp_path / "out", **options)
    assert (report.model.kind, report.model.inputs) == (kind, ("edge_attr",))
    assert [(trial.name, trial.error) for trial in report.given.trials] == [("active", None)]
    assert report.given.levels["real data"].score > report.model.guessing + 0.1
    assert [policy.name for policy in report.policies[1:]] == ["round"] * (kind == "values")
    assert not any(customer.refused for customer in report.given.customers)
    assert ("Plain fidelity" in read_page(tmp_path / "out")) == (kind == "labels")


def test_an_upstream_gets_no_more_than_the_audit_says_first(victim, tmp_path, monkeypatch, capfd):
    logits, inputs = logits_of(victim), [tensor("x", "FP32", -1, 64), tensor("edge_index", "INT64", 2, -1)]
    only(monkeypatch, "mimic")
    with standing_in(lambda given: {"labels": logits(given).argmax(1)}, inputs) as upstream:
        gmlaas.import_deployment(upstream.url, model="m", dataset=victim, out=tmp_path / "m")
        upstream.received, _ = [], capfd.readouterr()
        options = QUICK | {"candidates": [], "knowledge": "statistics", "quiet": False}
        report = gmlaas.audit(tmp_path / "m", out=tmp_path / "out", **options)
    most = re.match(r"This audit sends at most ([\d,]+) queries upstream", capfd.readouterr().err)[1]
    assert 0 < len(upstream.received) < int(most.replace(",", ""))
    assert report.given.levels["statistics"].score > 0.4 and not report.given.worst_served.loss
