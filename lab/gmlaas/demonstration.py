"""`gmlaas demo`: the whole job in one call."""

import sys
import time
from dataclasses import dataclass
from pathlib import Path

from gmlaas.attacking import attack
from gmlaas.evaluation import Evaluation, evaluate
from gmlaas.hosting import server_process
from gmlaas.keys import Keys
from gmlaas.plots import Curve, plot_curves
from gmlaas_server.training import train
from gmlaas_shared.folders import require_free, write_json

METHODS = ("trident", "boundary")


@dataclass(frozen=True)
class Demo:
    runs: dict[tuple[str, str], Evaluation]  # by method and defense
    plot: Path


def demo(dataset: str = "digits", *, out: Path | str | None = None, budget: int = 10_000) -> Demo:
    """Train a victim, serve it from its own process, and attack it with and without label flipping."""
    out = Path(out or time.strftime("out/demo-%Y%m%d-%H%M%S"))
    require_free(out)
    print(f"Training a GCN on {dataset}", file=sys.stderr)
    victim, threshold = out / "victim", budget // 10
    train(dataset, out=victim)

    runs, curves = {}, []
    for defense, policy in {"none": {}, "flip": {"flip_after": threshold}}.items():
        with (
            server_process([victim], policy) as server,
            Keys(server.url, admin_key_file=server.admin_key_file) as keys,
        ):
            label = f"half of the labels flipped after {threshold:,} queries" if policy else "no defense"
            print(f"Serving it at {server.url}, {label}", file=sys.stderr)
            for method in METHODS:
                folder = out / f"{method}-{defense}"
                attack(server.url, method=method, budget=budget, out=folder, key=keys.create(method))
                runs[method, defense] = result = evaluate(folder, victim)
                points = [(score.queries, score.fidelity) for score in result.checkpoints]
                curves.append(Curve(method, points, variant="flipping" if policy else "no defense"))

    write_json(out / "results.json", [{"defense": key[1], **run.model_dump()} for key, run in runs.items()])
    plot = out / "fidelity.png"
    title = f"Copying a GCN on {dataset} over HTTP (flipping starts at {threshold:,} queries)"
    plot_curves(plot, {title: curves}, "fidelity", floors={title: result.majority_fidelity})
    return Demo(runs, plot)
