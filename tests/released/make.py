"""How `stored.tar.gz` was made. It runs on the packages of commit 6fb5bc1, and on no later ones:

    git worktree add ../released 6fb5bc1
    PYTHONPATH=$(printf '%s:' ../released/{shared,server,attacker,lab}) python tests/released/make.py

Never make it again to get a test to pass: users hold what that commit wrote.
"""

import json
import os
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import numpy as np
import redis
import torch
from gmlaas_attacker.transports.connection import Connection

import gmlaas
from gmlaas.trials.hosting import local_transport, server_process
from gmlaas_attacker.runs.runner import run_attack
from gmlaas_attacker.transports.http import HttpTransport
from gmlaas_shared.datasets import stored_dataset
from gmlaas_shared.query import Query

FITS = {
    "node": ["adage", "grad2", "meco", "misinformation", "reprogram", "reprogram-published"],
    "link": ["adage", "decoy", "grad2", "meco", "misinformation", "reprogram", "reprogram-published"],
    "graph": ["adage", "decoy", "grad2", "meco", "misinformation", "reprogram", "reprogram-published"],
}
POLICY = {
    "rate": "off",
    "defense": ["decoy", "dawn"],
    "defenses": {"decoy": {"action": "log"}, "dawn": {"rate": 0.25}},
}
PLAN = {"method": "random-graph", "budget": 600, "settings": {"hidden": 8}}
OWNERS_CODE = """from torch import nn
from torch_geometric.nn import APPNP


class Net(nn.Module):
    def __init__(self, hops):
        super().__init__()
        self.linear, self.spread = nn.Linear(6, 3), APPNP(K=hops, alpha=0.5)

    def forward(self, x, edge_index):
        return self.spread(self.linear(x), edge_index).log_softmax(1)
"""
STUDY = """title = "Released"
utility = true

[[grid]]
victim = { hidden = 8, epochs = 20 }
policy = { name = "flip", defense = ["flip"], rate = "off" }
attack = { method = "random-graph" }
budget = 100
transport = "local"
"""
random = np.random.default_rng(0)


def write_datasets(work):
    def features(classes):
        return (np.eye(3).repeat(2, 1)[classes] + 0.5 * random.random((len(classes), 6))).astype("f4")

    names, nodes = np.array(["ash", "birch", "cedar"]), np.arange(150)
    edges = np.stack([np.tile(nodes, 2), np.concatenate([nodes + 3, nodes + 9]) % 150])
    ids = np.array([f"n{node}" for node in nodes])
    split = {"train_idx": nodes[:90], "val_idx": nodes[90:120], "test_idx": nodes[120:]}
    np.savez(
        work / "trees.npz", x=features(nodes % 3), edge_index=edges, y=names[nodes % 3], ids=ids, **split
    )
    batch = np.arange(120).repeat(random.integers(3, 7, 120))
    linked = np.flatnonzero(np.diff(batch) == 0)
    edges, y = np.stack([linked, linked + 1]), names[np.arange(120) % 3]
    np.savez(work / "chains.npz", x=features(batch % 3), edge_index=edges, y=y, batch=batch)


def make_models(work, out):
    for task, dataset in (("node", "trees"), ("link", "trees"), ("graph", "chains")):
        gmlaas.train(work / f"{dataset}.npz", out=out / task, task=task, hidden=8, epochs=200, device="cpu")

    (work / "net.py").write_text(OWNERS_CODE)
    weights = {"linear.weight": 3 * torch.eye(3).repeat_interleave(2, 1), "linear.bias": torch.zeros(3)}
    torch.save(weights, work / "net.pt")
    files = {"weights": work / "net.pt", "dataset": work / "trees.npz", "out": out / "imported"}
    gmlaas.import_model("net.py:Net", arguments={"hops": 2}, **files)


def queries_for(model):
    """Real items, the same with other features, and ids. Some defenses act only after dozens of graphs."""
    data = stored_dataset(model)
    size = 12 if data.batch is None else int((data.batch < 60).sum())
    real = {"x": data.x[:size], "edge_index": data.edge_index[:, (data.edge_index < size).all(0)]}
    if data.task == "link":
        real["pairs"] = torch.arange(size).view(2, -1)
    if data.task == "graph":
        real["batch"] = data.batch[:size]
    queries = [real, real | {"x": torch.tensor(random.normal(size=(size, 6))).float()}]
    if data.task == "node":
        queries.append({"nodes": data.test[:12]})
    if data.task == "link":
        queries.append({"pairs": data.pairs[:, data.test[::5]]})
    return [{name: tensor.tolist() for name, tensor in query.items()} for query in queries]


def answers(model, queries, **policy):
    served = []
    with local_transport(model, output="probs", rate="off", secret="fixed", device="cpu", **policy) as api:
        for number, query in enumerate(queries):
            arrays = {name: np.array(own, "f4" if name == "x" else "i8") for name, own in query.items()}
            served.append(api.send(Query(**arrays), str(number))[0].probs.astype(float).round(6).tolist())
    return served


def describe_models(out):
    described = {}
    for name in (*FITS, "imported"):
        model, data = out / name, stored_dataset(out / name)
        queries = queries_for(model)
        own = {"summary": data.summary(), "names": data.names(), "queries": queries, "defended": {}}
        own["answers"] = answers(model, queries)
        for defense in FITS.get(name, []):
            gmlaas.defend(model, defense, device="cpu")
            own["defended"][defense] = answers(model, queries, defense=[defense])
        described[name] = own
    return described


@contextmanager
def redis_server(folder):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    command = ["redis-server", "--bind", "127.0.0.1", "--port", str(port), "--dir", folder, "--save", ""]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        try:
            time.sleep(2)
            yield f"redis://127.0.0.1:{port}"
        finally:
            process.terminate()


def make_runs_and_store(work, out):
    def interrupt(spent, allowed, notes):
        if spent >= 200:
            raise KeyboardInterrupt

    victim = out / "node"
    gmlaas.defend(victim, "decoy", device="cpu")
    with (
        redis_server(work) as url,
        server_process([victim], POLICY | {"redis": url}) as server,
        gmlaas.Keys(server.url, admin_key_file=server.admin_key_file) as admin,
    ):
        keys = {name: admin.create(name, budget=1000) for name in ("finished", "unfinished", "revoked")}
        keys["slow"] = admin.create("slow", rate="30/min")
        admin.revoke("revoked")
        gmlaas.attack(server.url, key=keys["finished"], out=out / "finished", quiet=True, **PLAN)
        with closing(Connection(server.url, keys["unfinished"])) as link, suppress(KeyboardInterrupt):
            run_attack(HttpTransport(link), out=out / "unfinished", progress=interrupt, **PLAN)
        accounts = [key.model_dump(mode="json") for key in admin.list() if key.name in keys]
        verdicts = [each.model_dump() for each in gmlaas.verify(out / "finished", victim, redis=url)]
        with redis.from_url(url) as store:
            for name in store.scan_iter():
                store.persist(name)  # or the tests would depend on the date
            store.save()
    shutil.copy(work / "dump.rdb", out)
    scores = {run: gmlaas.evaluate(out / run, victim).model_dump() for run in ("finished", "unfinished")}
    store = {"policy": POLICY, "keys": keys, "accounts": accounts, "verdicts": verdicts}
    return {"plan": PLAN, "scores": scores, "store": store}


def make_experiment(work, out):
    out.mkdir()
    (out / "study.toml").write_text(STUDY)
    gmlaas.experiment(out / "study.toml", out=work / "results")
    shutil.copytree(work / "results/cache/cells", out / "cache/cells")


def main(archive):
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        work, out = Path(folder), Path(folder, "stored")
        os.chdir(work)
        write_datasets(work)
        make_models(work, out)
        expected = {"models": describe_models(out), **make_runs_and_store(work, out)}
        make_experiment(work, out / "experiment")
        (out / "expected.json").write_text(json.dumps(expected) + "\n")
        shutil.make_archive(archive, "gztar", out)


if __name__ == "__main__":
    main(str(Path(__file__).resolve().with_name("stored")))
