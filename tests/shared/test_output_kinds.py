"""A kind of output is one class and one line of the registry."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from pydantic import ValidationError
from sklearn import metrics

from gmlaas_attacker.attacks import ATTACKS, Attack, build_attack
from gmlaas_attacker.surrogates.building import build_network
from gmlaas_server.defenses import DEFENSES, Defense
from gmlaas_server.inference.hosted import HostedModel
from gmlaas_server.offline.defending import defend
from gmlaas_server.settings import exact_settings
from gmlaas_shared.backbones import Network, Spec
from gmlaas_shared.card import Card, Limits
from gmlaas_shared.datasets import Dataset, stored_dataset
from gmlaas_shared.errors import Invalid, Unsupported
from gmlaas_shared.graphs.tensors import Graph
from gmlaas_shared.models.folder import save_model
from gmlaas_shared.outputs import KINDS, output_kind
from gmlaas_shared.outputs.classes import Classes
from gmlaas_shared.outputs.labels import Labels
from gmlaas_shared.outputs.values import Values

LIMITS = Limits(max_rows=9, max_nodes=9, max_edges=9, max_body_bytes=999).model_dump()
SHAPE = {"task": "node", "features": 3, "classes": 2}
CARD = SHAPE | {"name": "m", "feature_range": (0, 1), "output": "labels", "limits": LIMITS}


class Signs(Classes):
    fewest_outputs = 1


class SignsAttack(Attack, frozen=True):
    kinds = ("signs",)


class SignsDefense(Defense, frozen=True):
    kinds = ("signs",)


@pytest.fixture
def folder(monkeypatch, tmp_path):
    monkeypatch.setitem(KINDS, "signs", f"{__name__}:Signs")
    rows = torch.arange(3)
    data = Dataset("d", 1, Graph(torch.eye(3), torch.tensor([[0], [1]])), rows * 0, *rows.split(1))
    network = Network(Spec(task="node", kind="signs", arch="gcn", features=3, classes=1))
    save_model(tmp_path / "m", network, {"dataset": "d"}, data.tensors())
    return tmp_path / "m"


def hosted(folder, *defenses):
    return HostedModel(folder, exact_settings(model=[folder], device="cpu", defense=list(defenses)))


def test_the_kind_follows_a_model_from_its_folder_to_its_surrogate(folder):
    card = Card.model_validate_json(hosted(folder).card.model_dump_json())
    stored_dataset(folder).require_splits()
    for described in (card, stored_dataset(folder), build_network(card).spec):
        assert type(output_kind(described)) is Signs


def test_attacks_refuse_a_kind_that_they_do_not_name(folder):
    card = hosted(folder).card
    SignsAttack().check("own", card, None)
    for name in ATTACKS:
        attack = build_attack(name, {})
        with pytest.raises(Unsupported, match=f"^{name} attacks models that give classes.*, not signs$"):
            attack.check(name, card.model_copy(update={"task": attack.tasks[0]}), None)


def test_defenses_refuse_a_kind_that_they_do_not_name(folder):
    assert hosted(folder, f"{__name__}:SignsDefense").defenses
    for name in DEFENSES:
        with pytest.raises(Unsupported, match=f"^{name} defends models that give classes.*, not signs$"):
            hosted(folder, name)
    with pytest.raises(Unsupported, match="guard defends models that give classes"):
        defend(folder, "guard")


@pytest.mark.parametrize(("model", "fields"), [(Card, CARD), (Spec, SHAPE | {"arch": "gcn"})])
def test_classes_is_the_default_and_is_never_written(model, fields):
    assert type(output_kind(model(**fields))) is Classes
    assert "kind" not in model(**fields).model_dump_json()
    assert "task" in model.model_json_schema(mode="serialization")["properties"]
    with pytest.raises(ValidationError, match="classes: must be at least 2"):
        model(**fields | {"classes": 1})
    with pytest.raises(Unsupported, match="unknown output kind 'ranks'; this version has classes, labels"):
        model(**fields, kind="ranks")


def test_no_kind_loads_torch_when_it_is_imported():
    code = f"import pkgutil, sys; [*map(pkgutil.resolve_name, {[*KINDS.values()]})]; print(*sys.modules)"
    assert "torch" not in subprocess.check_output([sys.executable, "-c", code], text=True).split()


def test_classes_cut_score_and_give_a_baseline():
    kind, logits = Classes(), torch.tensor([[0.0, 1.0], [2.0, 0.0], [0.0, 3.0], [0.0, 1.0]])
    assert kind.answer(logits.numpy(), "labels").probs is None
    assert np.allclose(kind.answer(logits.numpy(), "probs").probs, logits.softmax(1))
    assert kind.agreement(kind.predict(logits), torch.tensor([1, 1, 1, 0])) == 0.5
    assert kind.baseline(kind.predict(logits)) == 0.75


def test_imbalance_does_not_flatter_the_balanced_agreement():
    kind, reference = Classes(), torch.tensor([0] * 99 + [2])
    assert kind.agreement(reference * 0, reference) == 0.99
    assert kind.balanced_agreement(reference * 0, reference) == kind.balanced_baseline(reference) == 0.5


def test_labels_are_scored_one_by_one_and_missing_ones_are_left_out():
    kind, truth = Labels(), torch.tensor([[1, 0, 1], [0, np.nan, 1], [0, 1, 1], [0, 1, np.nan]])
    logits = torch.tensor([[2.0, 1, 1], [1, 9, 1], [-1, 2, 1], [-2, 3, -9]])
    predicted = kind.predict(logits)
    assert kind.agreement(predicted, truth) == pytest.approx((3 / 4 + 2 / 3 + 1) / 3)
    assert kind.balanced_agreement(predicted, truth) == pytest.approx((5 / 6 + 1 / 2) / 2)
    assert kind.metrics(logits, truth) == {"AUC": 1}
    known = ~truth.isnan()
    assert float(kind.loss(logits, truth)) == pytest.approx(
        metrics.log_loss(truth[known], logits[known].sigmoid())
    )
    received = kind.received({"probs": logits.numpy()}, 4, 3, None)
    assert received.labels.tolist() == predicted.tolist()
    assert np.allclose(received.probs, logits.sigmoid())
    with pytest.raises(Invalid, match="neither 0 nor 1"):
        kind.received({"labels": np.full((4, 3), 2)}, 4, 3, None)


def test_values_agree_by_the_variance_that_they_explain():
    kind, truth = Values(), torch.tensor([[1.0], [2], [np.nan], [6]])
    predicted, known = torch.tensor([[1.0], [3], [50], [5]]), [0, 1, 3]
    assert kind.agreement(predicted, truth) == pytest.approx(metrics.r2_score(truth[known], predicted[known]))
    assert kind.agreement(-predicted, truth) == kind.baseline(truth) == 0
    assert kind.metrics(predicted, truth)["MAE"] == pytest.approx(2 / 3)
    assert kind.loss(predicted, truth, "none").tolist() == [0, 1, 0, 1]
    answer = kind.answer(predicted.numpy(), "probs")
    assert list(answer.arrays()) == kind.output_names("probs") == ["values"]
    assert kind.changed(answer, kind.published(answer, [lambda values: values.clip(max=9)])) == 1
    with pytest.raises(Invalid, match="not finite"):
        kind.received({"values": truth.numpy()}, 4, 1, None)
