import shutil

import pytest
import torch
import torch.nn.functional as F

import gmlaas
from gmlaas.trials.evaluation import Referee
from gmlaas.trials.hosting import local_transport
from gmlaas_attacker.runs.folder import checkpoints, read_run
from gmlaas_server.offline.training import batches, fit, measure, own_loss
from gmlaas_shared.backbones import Network, Spec
from gmlaas_shared.datasets import load_dataset, stored_dataset
from gmlaas_shared.models.folder import read_info, save_model
from gmlaas_shared.outputs import output_kind


@pytest.fixture(scope="module")
def three_digits(graph_victim):
    return load_dataset(f"{graph_victim}:0,1,2")


def untrained(data, arch="sage"):
    torch.manual_seed(0)
    return Network(Spec(task="graph", arch=arch, features=data.x.shape[1], classes=data.classes))


def test_the_default_graph_victim_is_an_accurate_gin(graph_victim):
    info = read_info(graph_victim)
    assert info.spec.arch == "gin" and info.notes["accuracy"] > 0.85


@pytest.mark.parametrize("arch", ["inception", "dugnn", "sage", "giunet", "gic"])
def test_each_architecture_learns_and_is_served_as_trained(graph_victim, tmp_path, arch):
    folder = tmp_path / arch
    notes = gmlaas.train(f"{graph_victim}:0,1,2", out=folder, arch=arch, fold=4, epochs=5, device="cpu").notes
    data = stored_dataset(folder)
    with local_transport(folder, rate="off", device="cpu") as transport:
        answer, _ = transport.send(data.graph.take(data.test).query(), "key")
        assert (transport.card.task, transport.card.classes) == ("graph", 3)
    assert len(answer.labels) == len(data.test)
    assert (answer.labels == data.y[data.test].numpy()).mean() == notes["accuracy"] > 0.85


def test_a_seed_and_a_fold_fix_a_graph_victim(graph_victim, tmp_path):
    first, again, other = (
        gmlaas.train(f"{graph_victim}:0,1", out=tmp_path / str(i), fold=fold, epochs=1, device="cpu").sha256
        for i, fold in enumerate([2, 2, 3])
    )
    assert first == again and first["data"] != other["data"]


def test_an_epoch_holds_each_training_graph_once_in_even_batches(three_digits):
    epoch = list(batches(three_digits))
    assert {len(batch.labels) for batch in epoch} == {61, 62}
    whole = three_digits.select(three_digits.train)
    seen = torch.cat([batch.graph.x for batch in epoch])
    assert seen.sum(0).equal(whole.graph.x.sum(0)) and not seen.equal(whole.graph.x)


def test_fit_descends_the_given_loss_and_keeps_the_best_scored_epoch(three_digits):
    model, val, seen = untrained(three_digits), three_digits.select(three_digits.val), []

    def always_two(model, batch):
        return F.cross_entropy(batch.logits(model), torch.full_like(batch.labels, 2))

    def score(model):
        seen.append(val.logits(model))
        return (-abs(len(seen) - 3),)

    assert fit(model, three_digits, 4, loss=always_two, score=score) == 3
    assert val.logits(model).equal(seen[2]) and (seen[2].argmax(1) == 2).all()


def test_the_validation_loss_breaks_ties(three_digits, monkeypatch):
    results = iter([(0.8, 0.1), (0.9, 0.5), (0.9, 0.3), (0.9, 0.4)])
    monkeypatch.setattr("gmlaas_server.offline.training.measure", lambda *_: next(results))
    assert fit(untrained(three_digits), three_digits, 4) == 3


def test_only_dugnn_adds_a_kernel_loss_and_training_lowers_it(three_digits):
    val = three_digits.select(three_digits.val)

    def added(model):
        return own_loss(model.eval(), val).item() - measure(model, val, output_kind(model.spec))[1]

    assert added(untrained(three_digits, "gin")) == 0
    model = untrained(three_digits, "dugnn")
    before = added(model)
    fit(model, three_digits, 5)
    assert 0 < added(model) < before / 4


def test_the_referee_runs_a_clone_on_the_scored_graphs_alone(graph_victim):
    clone, rows = gmlaas.load_model(graph_victim), []
    clone.register_forward_hook(lambda _, inputs, logits: rows.append(len(logits)))
    score = Referee(graph_victim).score(0, clone, {})
    assert (rows, score.fidelity, score.accuracy) == ([180], 1, read_info(graph_victim).notes["accuracy"])


def test_best_accuracy_counts_an_inverted_clone_as_inverted_back(graph_victim, tmp_path, run_locally):
    victim = tmp_path / "two"
    accuracy = gmlaas.train(f"{graph_victim}:0,1", out=victim, epochs=5, device="cpu").notes["accuracy"]
    _, _, run = run_locally(victim, "knockoff", 30, {"effort": 0.1}, pool=f"{graph_victim}:2,3")
    inverted, first = gmlaas.load_model(victim), min(checkpoints(run).items())[1]
    for weight in inverted.head[-1].parameters():
        weight.detach().neg_()
    notes, record = read_info(first).notes, read_run(run)
    shutil.rmtree(first)
    save_model(first, inverted, notes)
    record.save(run, first)
    result = gmlaas.evaluate(run, victim)
    assert result.checkpoints[0].fidelity == 0 and result.best_fidelity == 1
    assert result.best_accuracy == pytest.approx(accuracy) and result.accuracy < accuracy
