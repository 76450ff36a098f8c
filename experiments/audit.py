"""Run the default audit of a GCN on Cora, and store it. With --render, only render the stored one."""

import argparse
import shutil
import tempfile
from pathlib import Path

import gmlaas
from experiments.tables import fill_pages
from experiments.tables.audit import STORED
from gmlaas.auditing.page import REPORT, render

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--render", action="store_true", help="use the stored report")
    parser.add_argument("--jobs", type=int, help="attacks to run at once")
    arguments = parser.parse_args()
    if not arguments.render:
        with tempfile.TemporaryDirectory() as folder:
            gmlaas.train("Cora", out=(model := Path(folder, "cora")))
            gmlaas.audit(model, out=Path(folder, "audit"), jobs=arguments.jobs)
            STORED.mkdir(exist_ok=True)
            shutil.copy(Path(folder, "audit", REPORT), STORED)
    render(STORED)
    fill_pages()
