"""Generated graphs in every file format: `python -m benchmarks.inputs NAME FOLDER`."""

import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl


class Shape(NamedTuple):
    nodes: int
    edges: int
    features: int
    classes: int
    words: int | None  # non-zero features per node; without it, they are dense


SHAPES = {
    "cora-1x": Shape(2_708, 5_278, 1_433, 7, words=18),
    "cora-10x": Shape(27_080, 52_780, 1_433, 7, words=18),
    "arxiv-sized": Shape(169_343, 1_166_243, 128, 40, words=None),
}


def generate(shape: Shape, folder: Path) -> None:
    """Features that lean to a node's class, and edges mostly within a class."""
    random, (nodes, edges, features, classes, words) = np.random.default_rng(0), shape
    y = np.arange(nodes) % classes

    def leaning(values: np.ndarray, to: np.ndarray, share: float) -> np.ndarray:
        return np.asarray(values + (random.random(values.shape) < share) * ((to - values) % classes))

    if words is None:
        x = 0.05 * random.normal(size=(classes, features))[y] + 0.1 * random.normal(size=(nodes, features))
        x = x.round(4).astype(np.float32)
    else:
        x = np.zeros((nodes, features), np.uint8)
        np.put_along_axis(
            x, leaning(random.integers(features - classes, size=(nodes, words)), y[:, None], 0.3), 1, 1
        )
    source, target = random.integers(nodes - classes, size=(2, edges))
    target = leaning(target, source, 0.7)

    folder.mkdir(parents=True, exist_ok=True)
    np.savez(folder / "graph.npz", x=x.astype(np.float32), edge_index=np.stack([source, target]), y=y)
    ids = "n" + pl.Series(np.arange(nodes)).cast(pl.String)
    tables = {
        "nodes": pl.DataFrame({"id": ids, "label": "c" + pl.Series(y).cast(pl.String)}).hstack(
            pl.DataFrame(x)
        ),
        "edges": pl.DataFrame({"source": ids.gather(source), "target": ids.gather(target)}),
    }
    for kind in ("csv", "parquet"):
        (folder / kind).mkdir(exist_ok=True)
        for name, table in tables.items():
            getattr(table, f"write_{kind}")(folder / kind / f"{name}.{kind}")


if __name__ == "__main__":
    generate(SHAPES[sys.argv[1]], Path(sys.argv[2]))
