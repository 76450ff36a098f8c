"""A defended victim in this process, with the real service, store and test."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import gmlaas
from gmlaas.trials.hosting import LocalTransport
from gmlaas.verification import Verdict, kept_items
from gmlaas.verification.plan import make_plan
from gmlaas.verification.suspects import Client, as_labels, first_rows
from gmlaas.verification.verdicts import judge
from gmlaas_server.defense_parts.storage import is_missing
from gmlaas_server.inference.predictor import Predictor, load_predictor
from gmlaas_server.service import Service
from gmlaas_server.settings import exact_settings
from gmlaas_shared.backbones import Network


def trained(cache: Path, victim: str, arch: str | None = None, seed: int = 0) -> Path:
    """`victim` is a dataset and a task, such as "Cora link"."""
    dataset, task = victim.split()
    if not (folder := cache / f"{dataset}-{task}-{arch or 'default'}-{seed}").exists():
        gmlaas.train(dataset, task=task, arch=arch, seed=seed, out=folder, device="cpu")  # type: ignore[arg-type]
    return folder


class Key(Client):
    def __init__(self, transport: LocalTransport) -> None:
        super().__init__(transport)
        self.id, self.usage = transport.usage().id, transport.usage


class Server:
    def __init__(self, folder: Path, service: Service, loop: asyncio.AbstractEventLoop) -> None:
        self.folder, self._service, self._loop = folder, service, loop
        self.victim = load_predictor(folder, "cpu")
        self.data = self.victim.data

    def new_key(self) -> Key:
        return Key(LocalTransport(self._service, self._loop))

    def verifier(self) -> Callable[[Network], list[Verdict]]:
        """Tests suspects on their labels alone, against every key that has kept items by now."""
        keys = self._loop.run_until_complete(kept_items(self._service.store, self.folder))
        plan = make_plan(self.victim, keys)

        def verify(suspect: Network) -> list[Verdict]:
            logits = first_rows(Predictor(suspect, self.data), plan.queries)
            return judge(plan, list(as_labels(logits, plan.classes.multi_label))).verdicts

        return verify


@contextmanager
def serving(folder: Path, output: str = "labels") -> Iterator[Server]:
    if is_missing(folder, "tiebreak", {}):
        gmlaas.defend(folder, "tiebreak", seed=0, device="cpu")
    service = Service(
        exact_settings(model=[folder], defense=["tiebreak"], output=output, rate="off", device="cpu")
    )
    with closing(asyncio.new_event_loop()) as loop:
        loop.run_until_complete(service.open())
        try:
            yield Server(folder, service, loop)
        finally:
            loop.run_until_complete(service.close())
