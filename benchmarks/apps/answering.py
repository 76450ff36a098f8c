"""The plain models, with the shortcuts that gmlaas has: ids from one pass at start-up, and shared passes."""

import os
import warnings
from collections.abc import Sequence
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from benchmarks.apps.packing import Arrays
from benchmarks.apps.plain import BY_TASK

VARIABLE = "PLAIN_MODELS"  # names the file to load


class Models:
    def __init__(self, file: Path | None = None) -> None:
        torch.set_num_threads(1)
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")  # requests are only read
        saved = torch.load(file or os.environ[VARIABLE])
        self.networks = {}
        for task, build in BY_TASK.items():
            self.networks[task] = build(*saved[task]["sizes"]).eval().requires_grad_(False)
            self.networks[task].load_state_dict(saved[task]["weights"])
        self._labels = self.networks["node"](*saved["node"]["hosted"]).argmax(1).numpy()
        self._embeddings = self.networks["link"](*saved["link"]["hosted"]).numpy()
        self._threshold = -float(saved["link"]["weights"]["bias"])

    def answer(self, queries: Sequence[Arrays]) -> list[NDArray[np.int64]]:
        """The labels of each query. Only queries of one kind share a pass."""
        if len(queries) > 1 and len({tuple(query) for query in queries}) > 1:
            return [self.answer([query])[0] for query in queries]
        if "nodes" in queries[0]:
            return [self._labels[query["nodes"]] for query in queries]
        if "pairs" in queries[0]:
            scores = (np.einsum("ij,ij->i", *self._embeddings[query["pairs"]]) for query in queries)
            return [(score > self._threshold).astype(np.int64) for score in scores]
        if len(queries) == 1:
            return [self._forward(queries[0])]
        nodes = rows = [0, *accumulate(len(query["x"]) for query in queries)]
        joined = {
            "x": np.concatenate([query["x"] for query in queries]),
            "edge_index": _shifted(queries, "edge_index", nodes),
        }
        if "batch" in queries[0]:
            rows = [0, *accumulate(int(query["batch"][-1]) + 1 for query in queries)]
            joined["batch"] = _shifted(queries, "batch", rows)
        labels = self._forward(joined)
        return [labels[start:end] for start, end in pairwise(rows)]

    def _forward(self, arrays: Arrays) -> Any:
        network = self.networks["graph" if "batch" in arrays else "node"]
        with torch.inference_mode():
            logits = network(**{name: torch.from_numpy(array) for name, array in arrays.items()})
        return logits.numpy().argmax(1)


def _shifted(queries: Sequence[Arrays], name: str, starts: list[int]) -> NDArray[np.int64]:
    return np.concatenate([query[name] + start for query, start in zip(queries, starts, strict=False)], -1)
