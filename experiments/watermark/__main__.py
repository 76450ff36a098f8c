"""`python -m experiments.watermark --run` runs the cases that have no stored result, then fills the page.

Keys and the server's secret are drawn afresh, so a second run has other coins.
"""

import json
import re
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

import gmlaas
from experiments.tables import fill_pages
from experiments.tables.records import TRACING, tracing_cases
from experiments.watermark.innocents import INNOCENTS
from experiments.watermark.server import serving, trained
from experiments.watermark.thieves import THIEVES, labels_of, real_rows, spreading
from gmlaas.trials.evaluation import Referee
from gmlaas.verification import Verdict
from gmlaas_server.defenses.tiebreak.band import own_logits

COPIES, KEYS = 10, 20
CITATIONS = ("Cora node", "CiteSeer node", "PubMed node")
DATA_FREE = ("Cora node", "digits node", "Cora link")
EVASIONS = list(THIEVES)[list(THIEVES).index("distils the copy again") :]

Result = dict[str, Any]


def cost(cache: Path, victim: str) -> Result:
    """On the test items, for each of the keys."""
    with serving(trained(cache, victim)) as server:
        data = server.data
        true, truth = own_logits(server.victim, data.test).argmax(1), data.y[data.test]
        served = torch.stack([labels_of(server.new_key(), data, data.test) for _ in range(KEYS)])
    return {
        "items": len(truth),
        "accuracy": float((true == truth).double().mean()),
        "served_accuracy": (served == truth).double().mean(1).tolist(),
        "changed": (served != true).double().mean(1).tolist(),
    }


def power(cache: Path, victim: str, thief: str) -> Result:
    """Copies share a server as far as its 20 keys allow."""
    together = 1 if THIEVES[thief] is spreading else COPIES
    folder = trained(cache, victim)
    return {
        "copies": [
            copy for _ in range(COPIES // together) for copy in copies_on_a_server(folder, thief, together)
        ]
    }


def copies_on_a_server(folder: Path, thief: str, count: int) -> Iterator[Result]:
    """Honest keys make up the rest, and each copy is tested against all."""
    with serving(folder, "probs" if "probabilities" in thief else "labels") as server:
        copies = [THIEVES[thief](server) for _ in range(count)]
        for _ in range(KEYS - sum(len(copy.keys) for copy in copies)):
            labels_of(server.new_key(), server.data, real_rows(server.data))
        verify, referee = server.verifier(), Referee(folder)
        for surrogate, keys in copies:
            verdicts, own = verify(surrogate), {key.id for key in keys}
            guilty = [verdict for verdict in verdicts if verdict.id in own]
            yield {
                "queries": sum(key.usage().queries for key in keys),
                "fidelity": referee.score(0, surrogate, {}).fidelity,
                "keys": len(verdicts),
                "named": any(verdict.trained_on for verdict in guilty),
                "copied": verdicts[0].copied,
                "p_value": min([1, *(verdict.p_value for verdict in guilty)]),
                "pooled_p_value": verdicts[0].pooled_p_value,
                "probed": sum(verdict.probed for verdict in guilty),
                "findings": [verdict.finding for verdict in guilty],
                "innocent": tally([verdict for verdict in verdicts if verdict.id not in own]),
            }


def false_accusations(cache: Path, victim: str, client: str, servers: int) -> Result:
    """Three architectures, trained on the victim's own data, against servers of 20 innocent keys."""
    folder, runs = trained(cache, victim), []
    suspects = [gmlaas.load_model(trained(cache, victim, arch, seed=1)) for arch in ("gcn", "gat", "sage")]
    for number in range(servers):
        with serving(folder) as server:
            # Keys that adapt do so to one suspect. The others are tested against all three.
            tested = suspects if client == "asks real items" else [suspects[number % len(suspects)]]
            with torch.no_grad():
                suspected = server.data.graph.logits(tested[0]).argmax(1)
            for _ in range(KEYS):
                INNOCENTS[client](server, server.new_key(), suspected)
            for verdicts in map(server.verifier(), tested):
                runs.append(tally(verdicts) | {"copied": verdicts[0].copied})
    return {"runs": runs}


def tally(innocent: list[Verdict]) -> Result:
    return {
        "keys": len(innocent),
        "named": sum(verdict.trained_on for verdict in innocent),
        "below_level": sum(verdict.uncorrected_p <= 0.01 for verdict in innocent),
    }


def cases(cache: Path) -> Iterator[tuple[Result, Callable[..., Result]]]:
    def copying(victim: str, thief: str) -> tuple[Result, Callable[..., Result]]:
        return {"study": "power", "victim": victim, "thief": thief}, partial(power, cache)

    for victim in (*CITATIONS, "digits node", "Cora link", "NCI1 graph"):
        yield {"study": "cost", "victim": victim}, partial(cost, cache)
    for thief in ("`active`", "own GCN", "own GAT", "own GraphSAGE"):
        yield from (copying(victim, thief) for victim in CITATIONS)
    for thief in ("`boundary`", "`trident`"):
        yield from (copying(victim, thief) for victim in DATA_FREE)
    yield copying("NCI1 graph", "own GIN")
    yield from (copying("Cora node", thief) for thief in EVASIONS)
    for client in INNOCENTS:
        for victim in CITATIONS[: 2 if client == "asks real items" else 1]:
            servers = 10 if client == "asks real items" else 50
            yield (
                {"study": "innocent", "victim": victim, "client": client},
                partial(false_accusations, cache, servers=servers),
            )


def main(
    run: Annotated[bool, typer.Option("--run", help="Without it, only the page is filled.")] = False,
    only: Annotated[str, typer.Option(help="A regular expression on a case's words.")] = "",
    cache: Path = Path("out/cache/watermark"),
) -> None:
    torch.set_num_threads(1)
    TRACING.parent.mkdir(exist_ok=True)
    for case, measure in cases(cache.resolve()):
        words = " ".join(case.values())
        if run and re.search(only, words) and case not in [each["case"] for each in tracing_cases()]:
            torch.manual_seed(0)
            began = time.process_time()
            result = measure(**{name: value for name, value in case.items() if name != "study"})
            seconds = round(time.process_time() - began)
            with TRACING.open("a") as file:
                print(json.dumps({"case": case, "cpu_seconds": seconds, **result}), file=file)
            print(f"{words}: {seconds} s", flush=True)
    fill_pages()


if __name__ == "__main__":
    typer.run(main)
