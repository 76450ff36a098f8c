"""A kind of output is one class and one line of the registry."""

import subprocess
import sys

import pytest
import torch
from pydantic import ValidationError

from gmlaas_attacker.attacks import ATTACKS, Attack, build_attack
from gmlaas_attacker.surrogates.building import build_network
from gmlaas_server.defenses import DEFENSES, Defense
from gmlaas_server.inference.hosted import HostedModel
from gmlaas_server.offline.defending import defend
from gmlaas_server.settings import exact_settings
from gmlaas_shared.backbones import Network, Spec
from gmlaas_shared.card import Card, Limits
from gmlaas_shared.datasets import Dataset, stored_dataset
from gmlaas_shared.errors import Unsupported
from gmlaas_shared.graphs.tensors import Graph
from gmlaas_shared.models.folder import save_model
from gmlaas_shared.outputs import KINDS, output_kind
from gmlaas_shared.outputs.classes import Classes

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
        with pytest.raises(Unsupported, match=f"^{name} attacks models that give classes, not signs$"):
            attack.check(name, card.model_copy(update={"task": attack.tasks[0]}), None)


def test_defenses_refuse_a_kind_that_they_do_not_name(folder):
    assert hosted(folder, f"{__name__}:SignsDefense").defenses
    for name in DEFENSES:
        with pytest.raises(Unsupported, match=f"^{name} defends models that give classes, not signs$"):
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
    with pytest.raises(Unsupported, match="unknown output kind 'ranks'; this version has classes"):
        model(**fields, kind="ranks")


def test_no_kind_loads_torch_when_it_is_imported():
    code = f"import pkgutil, sys; [*map(pkgutil.resolve_name, {[*KINDS.values()]})]; print(*sys.modules)"
    assert "torch" not in subprocess.check_output([sys.executable, "-c", code], text=True).split()
