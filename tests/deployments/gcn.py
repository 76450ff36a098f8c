"""A trained GCN for other servers' environments, which have numpy and not torch."""

import numpy as np

INPUTS = [
    {"name": "x", "datatype": "FP32", "shape": [-1, 64]},
    {"name": "edge_index", "datatype": "INT64", "shape": [2, -1]},
]
# Each server has a model for each kind of output.
OUTPUTS = {
    "mine": {"name": "scores", "datatype": "FP32", "shape": [-1, 10]},
    "hard": {"name": "labels", "datatype": "INT64", "shape": [-1, 1]},
}


def predict(model, x, edge_index):
    adjacency = np.zeros((len(x), len(x)), np.float32)
    np.add.at(adjacency, (edge_index[1], edge_index[0]), 1)
    np.fill_diagonal(adjacency, 1)
    scale = adjacency.sum(1) ** -0.5
    adjacency *= np.outer(scale, scale)

    with np.load("weights.npz") as weights:

        def layer(depth, h):
            prefix = f"encoder.convs.{depth}"
            return adjacency @ (h @ weights[f"{prefix}.lin.weight"].T) + weights[f"{prefix}.bias"]

        logits = layer(1, layer(0, x.astype(np.float32)).clip(min=0))
    return logits.argmax(1)[:, None] if OUTPUTS[model]["name"] == "labels" else logits
