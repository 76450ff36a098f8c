"""How import finds a model's inputs and outputs, and what it says where it cannot."""

import textwrap
from pathlib import Path

import numpy as np
import pytest
import torch
from tests.importing import shapes
from tests.importing.tiny import saved, write_dataset

import gmlaas
from gmlaas import GmlaasError
from gmlaas_shared.datasets import load_dataset

SOURCE = """
import torch
from torch_geometric.nn import GraphConv

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = GraphConv(5, 3)

    def forward(self, {parameters}):
        h = self.conv({arguments})
        return {returned}
"""


@pytest.fixture
def bring_with(tmp_path, monkeypatch):
    """Import one GraphConv behind this signature, into `out`. Also gives its own output on the data."""
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    layers = torch.nn.ModuleDict({"conv": shapes.pyg.GraphConv(5, 3)}).requires_grad_(False)
    saved(layers, "weights.pt")

    def run(parameters="x, edge_index", arguments=None, returned="h", traits="", out="out", **options):
        Path("net.py").write_text(
            SOURCE.format(parameters=parameters, arguments=arguments or parameters, returned=returned)
        )
        write_dataset("data.npz", *traits.split())
        return gmlaas.import_model("net:Net", weights="weights.pt", dataset="data.npz", out=out, **options)

    def own(weighted=False):
        graph = load_dataset("data.npz").graph
        return layers.conv(graph.x, graph.edge_index, graph.edge_weight if weighted else None)

    run.own = own
    return run


def served(folder="out"):
    return load_dataset(folder).graph.logits(gmlaas.load_model(folder)).detach()


@pytest.mark.parametrize(
    ("parameters", "arguments", "inputs", "weighted"),
    [
        ("edge_index, edge_weight, *, x", "x, edge_index, edge_weight", {}, True),
        ("x, edge_index, edge_attr", None, {}, True),
        ("x, edge_index, w=None", "x, edge_index, w", {"edge_weight": "w"}, True),
        ("data", "data.x, data.edge_index, data.edge_weight", {}, True),
        ("batch", "batch.h, batch.edge_index, batch.w", {"x": "h", "edge_weight": "w"}, True),
        ("data", "data.x, data.edge_index", {}, False),
        ("feat, adj=None", "feat, adj", {}, False),
        ("x, edge_index, edge_weight=None", "x, edge_index", {}, False),
        ("x, edge_index, edge_weight=None", "x, edge_index, edge_weight", {"edge_weight": ""}, False),
    ],
)
def test_it_gets_the_inputs_that_it_reads(bring_with, caplog, parameters, arguments, inputs, weighted):
    info = bring_with(parameters, arguments, traits="edge_weight", inputs=inputs)
    assert torch.allclose(served(), bring_with.own(weighted))
    assert info.spec.edge_weights == weighted == ("does not read the edge_weight" not in caplog.text)


def test_an_edge_input_that_the_data_lacks_gets_a_warning(bring_with, caplog):
    bring_with("x, edge_index, edge_weight")
    assert (
        "lack an input of the model, which is called as model(x, edge_index, edge_weight=None)" in caplog.text
    )


@pytest.mark.parametrize(
    ("returned", "output"),
    [
        ("x, h, h.sum()", None),
        ("{'embedding': x, 'scores': h}", None),
        ("h, h.softmax(1)", None),
        ("x[:, :3], h", "1"),
    ],
)
def test_the_scores_are_found_among_what_it_returns(bring_with, returned, output):
    bring_with(returned=returned, output=output)
    assert torch.allclose(served(), bring_with.own())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"returned": "x[:, :3], h"}, "parts 0 and 1 .* --output"),
        ({"returned": "x, h", "output": "scores"}, "its parts are 0, 1"),
        ({"parameters": "x, edge_index, bonds"}, "takes bonds.* --input FIELD=bonds"),
        ({"inputs": {"edge_attr": "bonds"}}, "--input names edge_attr, but data has x, edge_index"),
        ({"inputs": {"x": "atoms"}}, "--input names atoms, but net:Net takes x, edge_index"),
        ({"transforms": ["print(1)"]}, "not one of torch_geometric.transforms"),
        ({"transforms": ["SIGN(open('ran', 'w'))"]}, "cannot build the transform"),
        ({"returned": "h[:, 0]"}, "1 score.* 3 classes.* `kind` in dataset.toml"),
        ({"returned": "h[:, 0]", "traits": "values", "returns": "probs"}, "--returns is for"),
    ],
)
def test_what_is_unclear_is_refused_with_the_way_out(bring_with, options, message):
    with pytest.raises(GmlaasError, match=message):
        bring_with(**options)


@pytest.mark.parametrize("returned", ["{}", "{}.sigmoid()"])
def test_one_score_for_each_label_or_for_two_classes(bring_with, returned):
    labels = bring_with(returned=returned.format("h"), traits="labels")
    binary = bring_with(returned=returned.format("h[:, 0]"), traits="binary", classes=[0, 1], out="binary")
    assert torch.allclose(served().sigmoid(), bring_with.own().sigmoid(), atol=1e-6)
    assert torch.allclose(served("binary").softmax(1)[:, 1], bring_with.own()[:, 0].sigmoid(), atol=1e-6)
    assert labels.notes["metrics"].keys() == binary.notes["metrics"].keys() == {"AUC"}


@pytest.mark.parametrize(
    ("traits", "returned", "saved_as"),
    [
        ("values", "h[:, 0]", lambda h: h[:, 0]),
        ("labels", "h", torch.sigmoid),
        ("labels", "h", lambda h: h > 0),
    ],
)
def test_saved_values_and_labels_are_checked(bring_with, traits, returned, saved_as):
    write_dataset("data.npz", "edge_weight")
    np.save("saved.npy", saved_as(bring_with.own()))
    call = (
        "x, edge_index, edge_weight=None",
        "x, edge_index, edge_weight",
        returned,
        f"{traits} edge_weight",
    )
    with pytest.raises(GmlaasError, match=r"for output.* agree without edge_weight"):
        bring_with(*call, predictions="saved.npy")
    info = bring_with(*call, predictions="saved.npy", inputs={"edge_weight": ""})
    assert info.notes["predictions_checked"] == shapes.NODES


def test_a_regression_reports_its_error_and_notices_other_units(bring_with, caplog):
    arrays = dict(np.load(write_dataset("data.npz")))
    values = bring_with.own()[:, 0]
    np.savez("scaled.npz", **arrays | {"y": (10 * values + 100).numpy()})
    Path("net.py").write_text(
        SOURCE.format(parameters="x, edge_index", arguments="x, edge_index", returned="h[:, 0]")
    )
    info = gmlaas.import_model("net:Net", weights="weights.pt", dataset="scaled.npz", out="out")
    errors = (9 * values + 100)[load_dataset("out").test]
    assert info.notes["metrics"]["MAE"] == pytest.approx(float(errors.abs().mean()))
    assert "near 10 * answer +100" in caplog.text


def test_the_card_has_every_code_that_the_model_knows(tmp_path):
    dataset = write_dataset(tmp_path / "data.npz", "graphs", "codes", "values")
    weights = saved(shapes.Pna(), tmp_path / "weights.pt")
    info = gmlaas.import_model(f"{shapes.__file__}:Pna", weights=weights, dataset=dataset, out=tmp_path / "m")
    assert (info.spec.categories, info.spec.edge_categories) == ((shapes.ATOMS,), (shapes.BONDS,))
    model, inputs = gmlaas.load_model(tmp_path / "m"), load_dataset(dataset).graph.arrays()
    made_up, last = (inputs | {"x": torch.full_like(inputs["x"], code)} for code in (99.5, shapes.ATOMS - 1))
    assert torch.equal(model(**made_up), model(**last))


@pytest.mark.parametrize(
    ("script", "call"),
    [
        ("import argparse\nargs = argparse.ArgumentParser().parse_args()", r"parse_args\(\) on line 18"),
        ("torch.save({}, 'weights.pt')", r"torch\.save"),
        ("def step(loss):\n    loss.backward()\ndef main():\n    step(0)\nfor _ in [1]:\n    main()", "main"),
    ],
)
def test_a_training_script_is_refused_before_it_runs(bring, script, call):
    before = Path("weights.pt").read_bytes()
    with pytest.raises(GmlaasError, match=f'model.py is a script: .*{call}.*__name__ == "__main__"'):
        bring(f"open('ran', 'w').close()\n{script}\nNet = Base")
    assert not Path("ran").exists() and Path("weights.pt").read_bytes() == before
    assert bring(f"Net = Base\nif __name__ == '__main__':\n{textwrap.indent(script, '    ')}").imported


@pytest.mark.parametrize(
    ("parameters", "arguments", "name"),
    [
        ("data", "data.x, data.edge_index, data.edge_attr", "edge_attr"),
        ("x, edge_index, edge_attr=None", "x, edge_index, edge_attr", "edge_attr"),
        ("x, edge_index, w=None", "x, edge_index, w", "w"),
    ],
)
def test_weights_that_it_would_read_under_another_name_are_not_dropped(
    bring_with, parameters, arguments, name
):
    with pytest.raises(GmlaasError, match=f"give --input edge_weight={name}, and if not"):
        bring_with(parameters, arguments, traits="edge_weight")
    for out, given in (("weighted", name), ("plain", "")):
        bring_with(parameters, arguments, traits="edge_weight", inputs={"edge_weight": given}, out=out)
        assert torch.allclose(served(out), bring_with.own(weighted=bool(given)))


@pytest.mark.parametrize("script", ["import torch as th\nth.save", "from torch import save\nsave"])
def test_a_script_cannot_overwrite_the_weights_under_an_alias(bring_with, script):
    Path("script.py").write_text(script + "({}, 'weights.pt')")
    with pytest.raises(GmlaasError, match="is a script"):
        gmlaas.import_model("script:Net", weights="weights.pt", dataset="digits", out="out")
    assert torch.load("weights.pt")
