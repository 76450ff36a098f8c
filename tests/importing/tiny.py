"""Random datasets for the models of `shapes`."""

import numpy as np
import torch
from tests.importing.shapes import ATOMS, BONDS, CLASSES, FEATURES, NODES, RELATIONS


def write_dataset(file, *traits):
    """Of 40 nodes, or with "graphs" of 24 rings. Other traits say what the nodes, edges and labels are."""
    random, is_graphs = np.random.default_rng(0), "graphs" in traits
    batch = np.repeat(np.arange(24), random.integers(3, 7, 24)) if is_graphs else np.zeros(NODES, int)
    nodes, sizes = np.arange(len(batch)), np.bincount(batch)
    starts = (sizes.cumsum() - sizes)[batch]
    edges = np.stack([nodes, starts + (nodes - starts + 1) % sizes[batch]])
    if not is_graphs:
        edges = np.concatenate([edges, [nodes, (nodes + 7) % NODES]], axis=1)
    count, rows = edges.shape[1], len(sizes) if is_graphs else NODES
    arrays = {"x": random.normal(size=(len(batch), FEATURES)).astype("f4"), "y": np.arange(rows) % CLASSES}
    by_edge = {
        "edge_attr": random.random((count, 2), "f4"),
        "edge_weight": 0.1 + random.random(count, "f4"),
        "edge_type": random.integers(RELATIONS, size=count),
    }
    by_edge = {name: values for name, values in by_edge.items() if name in traits}
    if "codes" in traits:  # the models know more codes than these
        arrays["x"] = random.integers(ATOMS - 3, size=(len(batch), 1))
        by_edge["edge_attr"] = random.integers(BONDS - 1, size=(count, 1))
    if "values" in traits:
        arrays["y"] = random.normal(size=rows).astype("f4")
    if "labels" in traits:
        arrays["y"] = random.integers(2, size=(rows, CLASSES)).astype("f4")
        arrays["y"][0, 0] = np.nan
    if "binary" in traits:
        arrays["y"] = np.arange(rows) % 2
    arrays |= {name: np.concatenate([values, values]) for name, values in by_edge.items()}
    arrays |= {"batch": batch} if is_graphs else {}
    np.savez(file, edge_index=np.concatenate([edges, edges[::-1]], axis=1), **arrays)
    return file


def saved(model, file):
    model.eval()
    torch.save(model.state_dict(), file)
    return file
