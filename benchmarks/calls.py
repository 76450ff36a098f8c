"""What `benchmarks.features` runs in Python: `python -m benchmarks.calls FUNCTION ARGUMENT...`.

The `plain` functions are its floors: the same work as a script on the bare libraries would do it.
"""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any


@contextmanager
def _alone() -> Iterator[None]:
    """Report this block's time, in place of the whole process's."""
    began, cpu_began = time.perf_counter(), time.process_time()
    yield
    print("alone", time.perf_counter() - began, time.process_time() - cpu_began)


def load(path: str) -> None:
    import polars  # noqa: F401 (the floor does not pay for it either)

    from gmlaas_shared.datasets import load_dataset

    with _alone():
        load_dataset(path)


def plain_load(source: str) -> None:
    """Features and edges as arrays, with no ids looked up and nothing checked."""
    import numpy as np
    import polars as pl

    path = Path(source)
    with _alone():
        if path.is_file():
            dict(np.load(path))
        elif path.name == "raw":
            for kind in ("A", "graph_indicator", "node_labels", "graph_labels"):
                pl.read_csv(next(path.glob(f"*_{kind}.txt")), has_header=False)
        else:
            read = getattr(pl, f"read_{path.name}")
            read(path / f"edges.{path.name}")
            read(path / f"nodes.{path.name}").drop("id", "label").cast(pl.Float32).to_numpy(order="c")


def plain_train(victim: str, epochs: str, weights: str) -> None:
    """Adam, with a validation pass after each epoch."""
    import torch
    from torch.nn.functional import cross_entropy

    model, data = _plain(victim)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    train, val = (_batches(data, data[part]) for part in ("train", "val"))
    for _ in range(int(epochs)):
        for inputs, rows, labels in train():
            optimizer.zero_grad()
            cross_entropy(model.train()(*inputs)[rows], labels).backward()
            optimizer.step()
        with torch.no_grad():
            for inputs, _, _ in val():
                model.eval()(*inputs)
    torch.save(model.state_dict(), weights)


def plain_passes(victim: str, passes: str) -> None:
    """Over the test rows."""
    import torch

    model, data = _plain(victim)
    batches = list(_batches(data, data["test"])())
    with torch.no_grad():
        for inputs, _, _ in batches * int(passes):
            model.eval()(*inputs)


def _plain(victim: str) -> tuple[Any, dict[str, Any]]:
    from safetensors.torch import load_file

    from benchmarks.apps.plain import GCN, GIN

    data = load_file(Path(victim, "data.safetensors"))
    return (GIN if "batch" in data else GCN)(data["x"].shape[1], int(data["y"].max()) + 1), data


def _batches(data: dict[str, Any], rows: Any) -> Any:
    """A function that yields an epoch's inputs, output rows and labels."""
    from torch_geometric.data import Data
    from torch_geometric.loader import DataLoader
    from torch_geometric.utils import unbatch, unbatch_edge_index

    if (batch := data.get("batch")) is None:
        return lambda: [((data["x"], data["edge_index"]), rows, data["y"][rows])]
    x, edges = unbatch(data["x"], batch), unbatch_edge_index(data["edge_index"], batch)
    graphs = [Data(x[row], edges[row], y=data["y"][row]) for row in rows.tolist()]
    loader = DataLoader(graphs, batch_size=64, shuffle=True)
    return lambda: (((b.x, b.edge_index, b.batch), slice(None), b.y) for b in loader)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
