"""A trained GCN for other servers' environments, which have numpy and not torch."""

import numpy as np


def tensor(name, datatype, *shape):
    return {"name": name, "datatype": datatype, "shape": list(shape)}


def layouts(features, classes):
    """Each server has the GCN under each of these names, with these inputs and outputs."""
    usual = [tensor("x", "FP32", -1, features), tensor("edge_index", "INT64", 2, -1)]
    numbered = [tensor("INPUT__0", "FP64", -1, features), tensor("INPUT__1", "INT32", 2, -1)]
    return {
        "mine": (usual, [tensor("scores", "FP32", -1, classes)]),
        "hard": (usual, [tensor("labels", "INT64", -1, 1)]),
        "numbered": (numbered, [tensor("OUTPUT__0", "BYTES", -1), tensor("OUTPUT__1", "FP64", -1, classes)]),
    }


class GCN:
    def __init__(self, file="weights.npz"):
        self.weights = dict(np.load(file))
        first, last = (self.weights[f"encoder.convs.{depth}.lin.weight"] for depth in (0, 1))
        self.layouts = layouts(first.shape[1], len(last))

    def predict(self, model, given):
        """Tensors by name, from tensors by name."""
        inputs, outputs = self.layouts[model]
        logits = self.logits(*(given[each["name"]] for each in inputs))
        forms = {
            "FP32": lambda: logits,
            "FP64": lambda: logits.astype(np.float64),
            "INT64": lambda: logits.argmax(1)[:, None],
            "BYTES": lambda: np.array([b"class %d" % label for label in logits.argmax(1)], object),
        }
        return {each["name"]: forms[each["datatype"]]() for each in outputs}

    def logits(self, x, edge_index):
        adjacency = np.zeros((len(x), len(x)), np.float32)
        np.add.at(adjacency, (edge_index[1], edge_index[0]), 1)
        np.fill_diagonal(adjacency, 1)
        scale = adjacency.sum(1) ** -0.5
        adjacency *= np.outer(scale, scale)

        def layer(depth, h):
            prefix = f"encoder.convs.{depth}"
            return adjacency @ (h @ self.weights[f"{prefix}.lin.weight"].T) + self.weights[f"{prefix}.bias"]

        return layer(1, layer(0, x.astype(np.float32)).clip(min=0))
