"""Time each feature as a user calls it, in a process of its own, beside a floor."""

import argparse
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import orjson
from pydantic import BaseModel

from benchmarks.results import machine
from benchmarks.stack import ROOT
from benchmarks.workshop import EPOCHS, Cost, Workspace
from gmlaas_attacker.runs.folder import versions

RESULTS = ROOT / "experiments/results/timings/features.json"
FITTED = "reprogram", "guard", "decoy", "reprogram-published", "adage", "grad2", "misinformation", "meco"
GENERATED = "cora-1x", "cora-10x", "arxiv-sized"

Pair = tuple[Cost, Cost | None]  # ours, and the floor


class Measure(BaseModel, frozen=True):
    feature: str
    input: str
    variant: str
    ours: Cost
    floor: Cost | None


class Results(BaseModel):
    format: int = 1
    machine: str
    versions: dict[str, str]
    measures: list[Measure] = []


def start(space: Workspace, _: str, variant: str) -> Pair:
    if variant == "keys list":
        with space.server("texas") as url:
            ours = space.run(f"-m gmlaas keys list --url {url}")
        return ours, space.run("-c __import__('httpx')")
    if variant == "load_model":
        ours = space.run(f"-c __import__('gmlaas').load_model('{space.victim('texas')}')")
        return ours, space.run("-c __import__('torch')")
    return space.run(f"-m gmlaas {variant}"), space.run("-c __import__('typer')")


def load(space: Workspace, name: str, variant: str) -> Pair:
    from gmlaas_shared.datasets.named import data_root, load_named

    if variant == "tu":
        load_named(name, None)  # which downloads it if need be
        (space.folder / name).symlink_to(data_root().resolve() / name)
        path = f"{name}/raw"
    else:
        path = space.files(name, "graph.npz" if variant == "npz" else variant)
    return space.run(f"-m benchmarks.calls load {path}"), space.run(f"-m benchmarks.calls plain_load {path}")


def train(space: Workspace, name: str, _: str) -> Pair:
    return space.train(name), space.plain_train(name)


def import_model(space: Workspace, name: str, _: str) -> Pair:
    space.plain_train(name)
    spec = orjson.loads((space.folder / space.victim(name) / "model.json").read_bytes())["spec"]
    factory, outputs = ("GIN", "classes") if spec["task"] == "graph" else ("GCN", "outputs")
    sizes = f"--set features={spec['features']} --set {outputs}={spec['classes']}"
    source = f"{ROOT}/benchmarks/apps/plain.py:{factory} --weights {name}.pt --dataset {space.files(name)}"
    return space.run(f"-m gmlaas import {source} {sizes} --out imported/{name}"), space.plain_passes(name, 1)


def defend(space: Workspace, name: str, defense: str) -> Pair:
    return space.run(f"-m gmlaas defend {space.victim(name)} --defense {defense}"), None


def evaluate(space: Workspace, name: str, _: str) -> Pair:
    run = space.attacked(name)
    passes = 1 + len(list((space.folder / run / "checkpoints").iterdir()))
    return space.run(f"-m gmlaas evaluate {run} --victim {space.victim(name)}"), space.plain_passes(
        name, passes
    )


def verify(space: Workspace, name: str, _: str) -> Pair:
    command = f"-m gmlaas verify {space.attacked(name)} --victim {space.victim(name)} --redis {space.redis}"
    return space.run(command), space.plain_passes(name, 1)


def audit(space: Workspace, name: str, variant: str) -> Pair:
    flags = "" if variant == "default" else variant
    out = f"audits/{name}-{variant.split()[-1]}"
    return space.run(f"-m gmlaas audit --model {space.victim(name)} {flags} --out {out}"), None


def each(names: tuple[str, ...], *variants: str) -> list[tuple[str, str]]:
    return [(name, variant) for name in names for variant in variants or [""]]


FEATURES: dict[str, tuple[Callable[[Workspace, str, str], Pair], list[tuple[str, str]]]] = {
    "start": (start, each(("",), "--help", "train --help", "keys list", "load_model")),
    "load": (load, each(GENERATED, "csv", "parquet", "npz") + each(("AIDS", "Mutagenicity"), "tu")),
    "train": (train, each(tuple(EPOCHS))),
    "import": (import_model, each(("texas", "Photo", "cora-10x", "Mutagenicity"))),
    "defend": (defend, each(("Actor", "AIDS"), *FITTED) + each(GENERATED[:2], *FITTED[:2])),
    "evaluate": (evaluate, each(("Actor", "cora-10x", "arxiv-sized", "AIDS"))),
    "verify": (verify, each(("Actor", "cora-10x", "AIDS"))),
    "audit": (
        audit,
        [*each(("texas", "Actor", "cora-10x", "AIDS"), "--candidates none"), ("Actor", "default")],
    ),
}


def stored() -> Results:
    return Results.model_validate_json(RESULTS.read_bytes())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("features", nargs="*", help=f"of {', '.join(FEATURES)}; by default all but audit")
    parser.add_argument("--input", action="append", help="only on this input")
    parser.add_argument("--resume", action="store_true", help="keep what an interrupted run has stored")
    given = parser.parse_args()
    chosen = given.features or [name for name in FEATURES if name != "audit"]
    if unknown := set(chosen) - set(FEATURES):
        parser.error(f"no feature {unknown.pop()!r}")

    order = [(feature, *case) for feature, (_, cases) in FEATURES.items() for case in cases]
    wanted = [case for case in order if case[0] in chosen and case[1] in (given.input or [case[1]])]
    earlier = stored().measures if RESULTS.exists() else []
    done = {(each.feature, each.input, each.variant): each for each in earlier}
    done = {case: measure for case, measure in done.items() if given.resume or case not in wanted}
    with ExitStack() as stack:
        space = Workspace(Path(stack.enter_context(tempfile.TemporaryDirectory())), stack)
        for feature, name, variant in [case for case in wanted if case not in done]:
            ours, floor = FEATURES[feature][0](space, name, variant)
            done[feature, name, variant] = Measure(
                feature=feature, input=name, variant=variant, ours=ours, floor=floor
            )
            print(feature, name, variant, ours, "floor:", floor, file=sys.stderr)
            results = Results(
                machine=machine(),
                versions=versions(),
                measures=[done[case] for case in order if case in done],
            )
            RESULTS.parent.mkdir(parents=True, exist_ok=True)
            RESULTS.write_text(results.model_dump_json(indent=1) + "\n")
    subprocess.run([sys.executable, "-m", "experiments.tables"], cwd=ROOT, check=True)


if __name__ == "__main__":
    main()
