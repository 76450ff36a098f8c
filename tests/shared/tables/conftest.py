import pytest
from tests.shared.tables.sample import EDGES, NODES

from gmlaas_shared.datasets import load_dataset


@pytest.fixture
def load(tmp_path):
    def load(nodes=NODES, edges=EDGES, task=None, options=None, graphs=None):
        files = {"nodes.csv": nodes, "edges.csv": edges, "dataset.toml": options, "graphs.csv": graphs}
        for name, text in files.items():
            if text is not None:
                (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_dataset(tmp_path, task)

    return load
