"""Defenses, attacks and scoring on imported models."""

import shutil

import numpy as np
import pytest
import torch
from scipy.special import softmax

import gmlaas
from gmlaas import GmlaasError
from gmlaas.trials.hosting import local_transport
from gmlaas_server.defenses import DEFENSES, build_defense
from gmlaas_server.inference.hosted import HostedModel
from gmlaas_server.inference.predictor import Predictor
from gmlaas_server.offline.importing.probes import sample
from gmlaas_shared.datasets.traffic import RealTraffic
from gmlaas_shared.errors import Flagged
from gmlaas_shared.query import Query

# The other defenses see only answers and data, so one task stands for all.
USE_THE_NETWORK = ["reprogram", "meco", "misinformation", "grad2", "p-poison", "adage"]
CASES = [("Gcnii", defense) for defense in DEFENSES] + [
    (name, defense) for name in ("Links", "Graph") for defense in USE_THE_NETWORK
]


@pytest.fixture(autouse=True)
def fixed_secret(monkeypatch):
    """A model's secret also follows its weights' checksum, which differs from one processor to the next."""
    open_model = HostedModel.open
    monkeypatch.setattr(HostedModel, "open", lambda model, _, *rest: open_model(model, b"fixed", *rest))


def defended(folder, defense, copy):
    shutil.copytree(folder, copy)
    if (built := build_defense(defense, {})).needs_fit:
        settings = {"steps": 2} if hasattr(built, "steps") else {}
        gmlaas.defend(copy, defense, settings=settings, seed=0, device="cpu")
    return local_transport(copy, defense=[defense], output="probs", rate="off", device="cpu")


@pytest.mark.parametrize(("name", "defense"), CASES)
def test_a_defense_serves_an_imported_model(owned, tmp_path, name, defense):
    own = owned(name)
    traffic, rows = RealTraffic(own.data, own.info.spec.layers), own.data.test[::3][:20].numpy()
    queries = [traffic.whole(row) for row in rows]
    plain = Predictor(gmlaas.load_model(own.folder), own.data)
    with defended(own.folder, defense, tmp_path / "m") as service:
        if own.task != "graph":
            queries.append(traffic.by_id(rows))
        # `adage` flips nearly all labels once a key has seen a few communities, so each query gets a new key.
        keys = [service] + [service.another() if defense == "adage" else service for _ in queries[1:]]
        answers = [keys[i].send(query, f"first {i}")[0] for i, query in enumerate(queries)]
        assert np.array_equal(service.send(queries[0], "first 0")[0].probs, answers[0].probs)
        kept = [got.labels[0] == plain.logits(q)[0].argmax() for got, q in zip(answers, queries, strict=True)]
        assert all(np.allclose(answer.probs.sum(1), 1, atol=1e-4) for answer in answers)
        # Two steps do not teach a model to bear noise, and `flip` changes labels by design.
        assert np.mean(kept) > (0.2 if defense in ("meco", "reprogram-published", "flip") else 0.7)
        if defense == "reprogram":
            check_outliers_learn_nothing(service, plain)


@pytest.mark.parametrize("name", ["Gcnii", "Links", "Graph"])
@pytest.mark.parametrize("defense", ["guard", "decoy"])
def test_answers_are_true_until_a_key_is_flagged(owned, tmp_path, name, defense):
    own = owned(name)
    traffic, plain = (
        RealTraffic(own.data, own.info.spec.layers),
        Predictor(gmlaas.load_model(own.folder), own.data),
    )
    inputs = sample(own.data, [6] * 50)
    inputs["x"] = torch.rand(inputs["x"].shape, generator=torch.Generator().manual_seed(0))
    forged = Query(**{name: tensor.numpy() for name, tensor in inputs.items()})

    def is_true(key, query, request):
        return np.allclose(key.send(query, request)[0].probs, softmax(plain.logits(query), 1), atol=1e-4)

    with defended(own.folder, defense, tmp_path / "m") as honest:
        if defense == "guard":
            with pytest.raises(Flagged):
                honest.another().send(forged, "forged")
        else:
            assert not is_true(honest.another(), forged, "forged")
        assert all(is_true(honest, traffic.whole(row), f"real {row}") for row in own.data.test[:20].tolist())


def check_outliers_learn_nothing(service, plain):
    inputs = sample(plain.data, [6] * 200)
    inputs["x"] = 3 * torch.randn(inputs["x"].shape, generator=torch.Generator().manual_seed(0))
    query = Query(**{name: tensor.numpy() for name, tensor in inputs.items()})
    served, true = np.log(service.send(query, "noise")[0].probs), plain.logits(query)
    assert abs(np.corrcoef(served[:, 1] - served[:, 0], true[:, 1] - true[:, 0])[0, 1]) < 0.2


@pytest.mark.parametrize("name", ["jumping", "Links", "autoencoder", "Graph"])
def test_a_tap_changes_the_layers_for_one_call_only(owned, name):
    model, inputs, seen = gmlaas.load_model(owned(name).folder), sample(owned(name).data), []
    before = model(**inputs)
    assert not torch.allclose(model(**inputs, tap=lambda depth, h: seen.append(h.shape[1]) or -h + 1), before)
    assert seen == model.widths and torch.equal(model(**inputs), before)


def test_a_defense_that_needs_layers_says_so(bring):
    bring("class Net(Base):\n    def forward(self, x, _):\n        return self.conv.lin(x) + self.conv.bias")
    for defense in ("meco", "reprogram-published"):
        with pytest.raises(GmlaasError, match="model:Net calls no PyG message-passing layer"):
            gmlaas.defend("out", defense)
    gmlaas.defend("out", "reprogram", seed=0)


def test_an_imported_model_is_attacked_and_scored(owned, run_locally):
    own = owned("jumping")
    _, scores, _ = run_locally(own.folder, "real-data", 200, pool=str(own.folder))
    assert scores.fidelity > 0.7 and scores.victim_accuracy == own.info.notes["accuracy"]
