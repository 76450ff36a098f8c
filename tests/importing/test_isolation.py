"""No request affects another's answer, and a folder carries the code that it needs."""

import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from tests.importing import zoo

import gmlaas
from gmlaas import GmlaasError
from gmlaas.verification.suspects import first_rows
from gmlaas_server.inference.predictor import Predictor
from gmlaas_server.offline.importing.probes import sample
from gmlaas_shared.datasets import stored_dataset
from gmlaas_shared.query import Query


def doing(body, setup="pass"):
    lines = body.replace("\n", "\n        ")
    return (
        "MEMO = {}\nclass Net(Base):\n"
        f"    def __init__(self):\n        super().__init__()\n        {setup}\n"
        f"    def forward(self, x, edge_index):\n        {lines}\n        return self.conv(x, edge_index)"
    )


def test_layer_caches_are_off(owned):
    own, clean = owned("Appnp"), zoo.Appnp().eval()
    clean.load_state_dict(own.model.state_dict())
    model, small = gmlaas.load_model(own.folder), sample(own.data)
    model(**own.data.graph.arrays())
    assert not model.module.spread.cached
    assert torch.allclose(model(**small), clean(**small))


@pytest.mark.parametrize(
    "source",
    [
        doing("if not hasattr(self, 'edges'): self.edges = edge_index\nedge_index = self.edges"),
        doing("kept = x.clone()\nx.zero_()\nedge_index = edge_index.mul_(-1).neg()\nx = kept"),
        doing("pass", "self.conv.cached = True; self.conv(torch.ones(2, 64), torch.tensor([[0], [1]]))"),
    ],
    ids=["its own cache", "changes its inputs", "cached by the factory"],
)
def test_what_a_call_leaves_behind_is_dropped(bring, small, source):
    bring(), bring(source, out="sly")
    plain, sly = gmlaas.load_model("out"), gmlaas.load_model("sly")
    for seed in range(2):
        inputs = sample(small[0], seed=seed)
        assert torch.equal(sly(**inputs), plain(**inputs))
        assert all(map(torch.equal, inputs.values(), sample(small[0], seed=seed).values()))


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (doing("x = F.dropout(x, 0.1)"), "random numbers in eval mode.*training=self.training"),
        (doing("import random\nx = x + random.random()"), "random numbers"),
        (doing("x = self.memo.setdefault(len(x), x)", "self.memo = {}"), r"a call changes self\.memo"),
        (doing("edge_index = MEMO.setdefault('edges', edge_index)"), "a global"),
        (doing("self.mean.lerp_(x.mean(), 1e-9)", "self.mean = torch.zeros(())"), r"changes self\.mean"),
        (
            doing("x = x + self.own", "self.own = torch.zeros(1797, 64)"),
            "its own graph but not on a client's",
        ),
        (doing("open('model.py').close()"), "does not work away from its files.*model.py"),
    ],
)
def test_other_state_and_randomness_are_refused(bring, source, message):
    with pytest.raises(GmlaasError, match=message):
        bring(source)
    assert not Path("out").exists()


def test_odd_models_get_a_warning(bring, caplog):
    bring()
    assert not caplog.text
    bring(doing("x = torch.ones_like(x)"), out="blind")
    assert "do not depend on x" in caplog.text and "no better than the majority" in caplog.text
    torch.save(zoo.Graph(17, 2).state_dict(), "graphs.pt")
    Path("leaky.py").write_text(Path(zoo.__file__).read_text().replace("edge_index), batch)", "edge_index))"))
    sizes = {"features": 17, "classes": 2}
    bring(
        factory="leaky:Graph",
        weights="graphs.pt",
        dataset="digits:0,1",
        task="graph",
        arguments=sizes,
        classes=[0, 1],  # random weights may suit the other order
        out="g",
    )
    assert "depends on the other graphs" in caplog.text


def test_threads_do_not_see_each_others_values(bring, small):
    bring(doing("import time\nself.x = x\ntime.sleep(0.002)\nx = self.x"))
    model, requests = gmlaas.load_model("out"), [sample(small[0], seed=seed) for seed in range(8)]
    with ThreadPoolExecutor(8) as pool:
        together = list(pool.map(lambda inputs: model(**inputs), requests))
    assert all(torch.equal(model(**inputs), got) for inputs, got in zip(requests, together, strict=True))


def test_a_local_package_travels_with_the_folder(bring, small):
    files = {
        "nets/__init__.py": "",
        "nets/main.py": "import model\nimport parts.scale\nfrom .lazy import Net",
        "nets/lazy.py": "from model import Base\nclass Net(Base):\n    def forward(self, x, edge_index):\n"
        "        from parts.scale import BY\n        return BY * super().forward(x, edge_index)",
        "parts/scale.py": "BY = 2",
    }
    for name, text in (files | {"nets/secrets.py": ""}).items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text)
    bring(out="plain")
    assert bring(factory="nets.main:Net").imported.code.keys() == {*files, "model.py"}
    shutil.rmtree("nets"), shutil.rmtree("parts"), Path("model.py").write_text("raise SystemExit")
    inputs = sample(small[0])
    moved = gmlaas.load_model(shutil.move("out", "moved"))
    assert torch.equal(moved(**inputs), 2 * gmlaas.load_model("plain")(**inputs))
    assert not {"model", "nets", "parts"} & sys.modules.keys()

    Path("moved/code/parts/scale.py").write_text("open('ran', 'w')")
    with pytest.raises(GmlaasError, match=r"corrupt model folder: code/parts/scale\.py"):
        gmlaas.load_model("moved")
    assert not Path("ran").exists()


def test_a_module_from_elsewhere_on_the_path_travels_too(bring, tmp_path_factory, monkeypatch):
    (library := tmp_path_factory.mktemp("library")).joinpath("helpers.py").touch()
    monkeypatch.syspath_prepend(library)
    recipe = bring("import helpers, scipy\nNet = Base").imported
    assert recipe.code.keys() == {"helpers.py", "model.py"} and "scipy" in recipe.packages


def test_a_module_loaded_by_name_is_refused(bring, monkeypatch):
    Path("by_name").mkdir(), Path("by_name/__init__.py").touch()
    monkeypatch.syspath_prepend(Path.cwd())
    with pytest.raises(GmlaasError, match="use `import by_name`"):
        bring("import importlib\nimportlib.import_module('by_name')\nNet = Base")
    del sys.modules["by_name"]


def test_a_library_that_changes_the_answers_is_noticed(owned, monkeypatch):
    folder = owned("Appnp").folder
    monkeypatch.setattr("torch_geometric.nn.APPNP.forward", lambda self, x, edge_index: x)
    with pytest.raises(GmlaasError, match=r"imported with torch .* no longer gives the answers"):
        gmlaas.load_model(folder)


def test_a_suspect_never_runs_its_code(bring, victim, tmp_path):
    bring(f"open({str(tmp_path / 'ran')!r}, 'w').close()\nNet = Base")
    shutil.copytree("out", "run/surrogate")
    Path("ran").unlink()
    for suspect in ("out", "run"):
        with pytest.raises(GmlaasError, match="would run code"):
            gmlaas.verify(suspect, victim, redis="redis://127.0.0.1:1")
    assert not Path("ran").exists()


def test_verify_gives_an_imported_victim_one_stored_item_at_a_time(bring, small):
    bring(doing("x = x - x.mean(0)"))
    victim = Predictor(gmlaas.load_model("out"), small[0])
    queries = [Query(sample(small[0], seed=seed)["x"].numpy()) for seed in range(3)]
    assert np.array_equal(first_rows(victim, queries), [victim.logits(query)[0] for query in queries])


def test_a_server_elsewhere_answers_each_request_alone(bring, owned, caplog, start_server):
    bring(doing("edge_index.max()\nx = x.pow(9).log1p()"), out="models/fussy")
    assert "a graph without edges will get a 422" in caplog.text
    Path("model.py").unlink()
    graphs, links = owned("Graph"), owned("Links")
    server = start_server(
        *(f"--model={each}" for each in ("models/fussy", graphs.folder, links.folder)), "--output=probs"
    )
    with server.client() as client:

        def ask(name, body):
            return client.post(f"/v1/models/{name}/predict", json=body)

        def matches(own, query):
            got = ask(own.folder.name, {name: array.tolist() for name, array in query.arrays().items()})
            alone = Predictor(gmlaas.load_model(own.folder), stored_dataset(own.folder)).logits(query)
            return np.allclose(got.json()["probs"], torch.tensor(alone).softmax(1), atol=1e-6)

        loop = [[0], [0]]
        for body in ({"x": [[1] * 64]}, {"x": [[1e6] * 64], "edge_index": loop}):
            refused = ask("fussy", body)
            assert refused.status_code == 422 and "model:Net" not in refused.text
        assert ask("fussy", {"x": [[1] * 64], "edge_index": loop}).status_code == 200
        assert matches(links, Query(pairs=links.data.pairs[:, :5].numpy()))
        queries = [graphs.data.graph.take(row[None]).query() for row in graphs.data.test[:6]]
        with ThreadPoolExecutor(6) as pool:
            assert all(pool.map(lambda query: matches(graphs, query), queries))
