"""An imported model is its owner's model, whatever it returns and however it was saved."""

import argparse
import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from tests.importing import zoo
from typer.testing import CliRunner

import gmlaas
from gmlaas import GmlaasError
from gmlaas.cli import app
from gmlaas_shared.datasets import stored_dataset

GRAPHS = {"dataset": "digits:0,1", "task": "graph"}


def returning(expression, arguments="x, edge_index"):
    return f"""
    class Net(Base):
        def forward(self, {arguments}):
            h = self.conv(x, edge_index)
            return {expression}
    """


def logits_of(folder, data):
    return gmlaas.load_model(folder)(**data.graph.arrays()).detach()


@pytest.mark.parametrize(
    ("name", "returns", "layers"),
    [
        ("Appnp", "log-probs", 3),
        ("Gcnii", "logits", 2),
        ("jumping", "logits", 2),
        ("Links", "logits", 1),
        ("autoencoder", "probs", 1),
        ("Graph", "logits", 1),
    ],
)
def test_it_answers_as_the_owners_model_does(owned, name, returns, layers):
    own = owned(name)
    test, model = own.data.select(own.data.test), gmlaas.load_model(own.folder)
    expected = own.logits(test)
    assert not model.training
    assert torch.allclose(test.logits(model).softmax(1), expected.softmax(1), atol=1e-5)
    assert own.info.notes["accuracy"] == pytest.approx((expected.argmax(1) == test.labels).double().mean())
    assert own.info.notes["accuracy"] > own.info.notes["majority_rate"] + 0.1
    assert (own.info.imported.returns, own.info.spec.layers) == (returns, layers)


def test_probabilities_are_served_as_they_are(bring, small):
    bring()
    assert bring(returning("h.softmax(1)"), out="probs").imported.returns == "probs"
    assert torch.allclose(*(logits_of(out, small[0]).softmax(1) for out in ("out", "probs")), atol=1e-5)


def test_one_score_a_pair_means_the_same_in_every_form(bring):
    score, answers = "1 - (h[pairs[0]] - h[pairs[1]]).abs().mean(1)", []
    for form, returns in (("{}", None), ("({}).sigmoid()[:, None]", None), ("F.logsigmoid({})", "log-probs")):
        source, out = returning(form.format(score), "x, edge_index, pairs"), f"out{len(answers)}"
        if returns:
            with pytest.raises(GmlaasError, match="say what they are with --returns"):
                bring(source, task="link", out=out)
        bring(source, task="link", returns=returns, out=out)
        answers.append(logits_of(out, stored_dataset(Path(out))))
    assert all(torch.allclose(answers[0], other, atol=1e-4) for other in answers[1:])


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (returning("h.sum(), None"), {}, "returned a tuple"),
        (returning("h.argmax(1)"), {}, "tensor of torch.int64"),
        (returning("h.mean(0, keepdim=True)"), {}, r"shape \[1, 10\] for 1797 nodes"),
        (returning("h[:, :7]"), {}, "7 score.* 10 classes"),
        (returning("h * torch.nan"), {}, "NaN"),
        (returning("h.sigmoid()"), {}, "--returns"),
        (returning("h"), {"returns": "probs"}, "are logits"),
        (
            returning("self.conv(torch.ones(len(x), 64), edge_index)").replace("h = ", "# "),
            GRAPHS,
            "for 72 graphs",
        ),
        (returning("h", "x, edge_index, batch"), GRAPHS, "17 features"),
        (returning("h", "data"), {}, r"NameError.* as model\(data\); .* a subclass"),
        (returning("h"), {"task": "link"}, r"needs forward\(x, edge_index, pairs\)"),
        ("Net = Base", {"arguments": {"hidden": 8}}, "'hidden'.*--set"),
        ("Net = Base", {"arguments": {"act": print}}, "stored as JSON"),
        ("Net = Base()", {}, "is no factory"),
        ("Net = dict", {}, "not a torch.nn.Module"),
        ("", {}, "module 'model' has no attribute 'Net'"),
        ("import absent", {}, r"No module named 'absent' \(model.py, line 16\)"),
        ("raise SystemExit(2)", {}, "cannot load model:Net: SystemExit"),
        ("", {"factory": "model"}, "package.module:factory"),
    ],
)
def test_a_model_that_cannot_be_served_is_refused_with_the_cause(bring, source, options, message):
    with pytest.raises(GmlaasError, match=message):
        bring(source, **options)
    assert not Path("out").exists()


@pytest.mark.parametrize(
    "wrap",
    [
        lambda state: {"state_dict": {f"model.{name}": t for name, t in state.items()}, "epoch": 3},
        lambda state: {f"module._orig_mod.{name}": t.double() for name, t in state.items()},
        lambda state: {name: t.half() for name, t in state.items()},
        lambda state: {
            "model_state_dict": state,
            "optimizer": {"state": {0: {"step": torch.ones(1)}}},
            "loss": torch.ones(1),
            "best": np.float64(0.9),
            "args": argparse.Namespace(lr=0.1),
        },
    ],
)
def test_checkpoints_load_as_people_save_them(bring, small, wrap):
    torch.save(wrap(small[1]), "weights.pt")
    bring()
    assert torch.allclose(gmlaas.load_model("out").module.conv.bias, small[1]["conv.bias"], rtol=1e-3)


def test_a_checkpoint_from_a_gpu_loads(bring, small, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda _: "cuda:3")
        torch.save(small[1], "weights.pt")
    assert b"cuda:3" in Path("weights.pt").read_bytes()
    assert bring().notes["accuracy"] > 0.8


def test_tied_weights_need_one_name_and_must_agree(bring, small):
    tied = "def Net():\n    net = Base()\n    net.again = net.conv\n    return net"
    safetensors.torch.save_file(small[1], "weights.safetensors")
    assert bring(tied, weights="weights.safetensors").notes["accuracy"] > 0.8
    torch.save(small[1] | {"again.bias": torch.zeros(10)}, "weights.pt")
    with pytest.raises(GmlaasError, match=r"ties conv\.bias"):
        bring(tied, out="other")


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


@pytest.mark.parametrize(
    ("save", "message"),
    [
        (lambda s, f: torch.save(zoo.Appnp(), f), r"pickled .*torch\.save\(model\.state_dict\(\)"),
        (lambda s, f: torch.save({"model": s, "trap": Trap()}, f), "pickled"),
        (lambda s, f: f.write_bytes(pickle.dumps(Trap())), "save the weights alone"),
        (lambda s, f: f.write_bytes(f.read_bytes()[:200]), "not a whole"),
        (lambda s, f: torch.save([1], f), "no state dict"),
        (lambda s, f: torch.save({"model": s, "ema": s}, f), r"several sets of weights \(model, ema\)"),
        (lambda s, f: torch.save(s | {"conv.bias": torch.ones(7)}, f), r"\[7\] in the file but \[10\]"),
        (lambda s, f: torch.save({"b": s["conv.bias"]}, f), r"lacks conv\.bias, .* the model has no b"),
    ],
)
def test_other_weights_are_refused_and_no_pickle_runs(bring, small, save, message):
    save(small[1], Path("weights.pt"))
    with pytest.raises(GmlaasError, match=message):
        bring()
    assert not Path("ran").exists()


def test_a_wrong_class_order_is_refused_and_the_right_one_keeps_the_models_columns(bring, small, caplog):
    shifted, order = returning("h.roll(1, 1)"), [9, *range(9)]
    with pytest.raises(GmlaasError, match="far more often with --classes 9,0,1,2,3,4,5,6,7,8"):
        bring(shifted)
    assert not list(Path().glob("*out*"))
    assert bring(shifted, classes=range(10)).notes["accuracy"] < 0.1
    assert "--classes 9,0,1,2,3,4,5,6,7,8" in caplog.text
    assert bring(shifted, classes=order, out="right").notes["accuracy"] > 0.8
    assert torch.equal(logits_of("out", small[0]), logits_of("right", small[0]))
    assert stored_dataset(Path("right")).class_names == tuple(map(str, order))
    torch.save(logits_of("right", small[0]).argmax(1).sub(1) % 10, "saved.pt")
    with pytest.raises(GmlaasError, match="agree with --classes 9,0,1,2,3,4,5,6,7,8"):
        bring(shifted, predictions="saved.pt", out="checked")


def test_saved_predictions_are_checked(bring, small):
    data, _ = small[0], bring()
    logits = logits_of("out", data)
    np.save("labels.npy", labels := logits.argmax(1).numpy())
    torch.save(logits[data.test].softmax(1).half(), "test.pt")
    assert bring(predictions="labels.npy", out="a").notes["predictions_checked"] == len(data.y)
    assert bring(predictions="test.pt", out="b").notes["predictions_checked"] == len(data.test)
    Path("saved.csv").write_text(f"id,prediction\n5,{labels[5]}\n0,{(labels[0] + 1) % 10}\n")
    torch.save(3 * logits, "sharper.pt")
    for file, message in {
        "saved.csv": f"1 of 2 rows: its node 0 has class {(labels[0] + 1) % 10}, but",
        "sharper.pt": "has probability",
    }.items():
        with pytest.raises(GmlaasError, match=message):
            bring(predictions=file, out="c")
    assert not Path("c").exists()


def test_a_link_models_saved_scores_name_their_pairs(owned, tmp_path):
    own, file = owned("Links"), tmp_path / "saved.csv"
    probs = own.logits(own.data.select(own.data.test[:2])).softmax(1)[:, 1].tolist()
    (a, c), (b, d) = own.data.pairs[:, own.data.test[:2]].tolist()
    file.write_text(f"source,target,score\n{a},{b},{probs[0]}\n{c},{d},{1 - probs[1]}\n")
    with pytest.raises(GmlaasError, match=f"1 of 2 rows: its pair {c}, {d} has class"):
        gmlaas.import_model(
            f"{zoo.__file__}:Links",
            weights=own.weights,
            dataset=own.folder,
            predictions=file,
            out=tmp_path / "m",
        )


def test_a_link_model_is_called_in_halves_only_if_they_give_its_answers(bring):
    source = """
    class Net(Base):
        encode = Base.forward

        def decode(self, z, pairs):
            return 1 - (z[pairs[0]] - z[pairs[1]]).abs().mean(1)

        def forward(self, x, edge_index, edge_label_index):
            return {} * self.decode(self.encode(x, edge_index), edge_label_index)
    """
    assert bring(source.format(1), task="link").imported.pairs == "decode"
    assert bring(source.format(2), task="link", out="other").imported.pairs == "edge_label_index"


def test_forgotten_normalisation_is_caught_and_then_served(bring, small):
    data, _ = small[0], bring()
    expected = gmlaas.load_model("out")(data.x / data.x.sum(1, keepdim=True), data.edge_index).detach()
    torch.save(expected, "saved.pt")
    with pytest.raises(GmlaasError, match="agree with --normalize-features"):
        bring(predictions="saved.pt", out="scaled")
    bring(predictions="saved.pt", normalize_features=True, out="scaled")
    assert torch.allclose(logits_of("scaled", data), expected)


def test_the_command_takes_the_owners_own_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("pets").mkdir()
    rows = [(f"n{i}", ["cat", "dog"][i % 2], i % 2, 1 - i % 2) for i in range(8)]
    Path("pets/nodes.csv").write_text("id,label,barks,purrs\n" + "".join("%s,%s,%d,%d\n" % r for r in rows))  # noqa: UP031
    Path("pets/edges.csv").write_text("source,target\nn0,n2\nn1,n3\n")
    Path("split.csv").write_text("id,split\nn0,train\nn1,train\nn2,val\nn5,test\nn6,test\nn7,test\n")
    Path("saved.csv").write_text("id,prediction\nn6,cat\nn7,dog\n")
    torch.save({"convs.0.lin.weight": 3 * torch.eye(2)}, "weights.pt")
    result = CliRunner().invoke(
        app,
        "import torch_geometric.nn:GCN --weights weights.pt --dataset pets --out out --classes dog,cat "
        "--set in_channels=2 --set hidden_channels=2 --set num_layers=1 --set bias=false --set act=relu "
        "--split split.csv --predictions saved.csv --layers 2",
        catch_exceptions=False,
    )
    assert (
        "test accuracy 100.0% (majority class 66.7%)" in result.output
        and "all 2 predictions" in result.output
    )
    data = stored_dataset(Path("out"))
    assert (data.class_names, [data.ids[row] for row in data.test]) == (("dog", "cat"), ["n5", "n6", "n7"])
    assert json.loads(Path("out/model.json").read_text())["spec"]["layers"] == 2
    assert not Path("out/code").exists()
