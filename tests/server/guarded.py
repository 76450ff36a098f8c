"""A model with `guard` or `decoy`, its service, and the clients of that service."""

import asyncio
from contextlib import suppress
from dataclasses import replace

import httpx
import numpy as np
from scipy.special import softmax

import gmlaas
from gmlaas_server.defense_parts.storage import open_defense
from gmlaas_server.http.app import create_app
from gmlaas_server.inference.predictor import Predictor
from gmlaas_server.metering.store import ID_LENGTH, account_of, new_key
from gmlaas_server.service import Service
from gmlaas_server.settings import exact_settings
from gmlaas_shared.datasets import stored_dataset
from gmlaas_shared.datasets.traffic import RealTraffic
from gmlaas_shared.errors import Flagged
from gmlaas_shared.query import Query

TASKS = ["node", "link", "graph"]


class Fitted:
    """A victim and its defense, with real queries about test items and forgeries of them."""

    def __init__(self, folder, name):
        self.folder, self.name, self.data = folder, name, stored_dataset(folder)
        self.plain = Predictor(gmlaas.load_model(folder), self.data)
        self.defense = open_defense(folder, name, {}, self.plain)
        self.rows = np.random.default_rng(0).permutation(self.data.test.numpy())
        self._traffic = RealTraffic(self.data, 1)
        self.real = self.about(self.rows[:60])
        self.forged = [replace(query, x=self.marginals(len(query.x), i)) for i, query in enumerate(self.real)]

    def about(self, rows):
        """Each graph, or the neighbourhood of each node or pair."""
        return [self._traffic.whole(row) for row in rows]

    def nodes(self, count):
        """The features of so many real nodes, which for a node model are test items."""
        return self.data.x.numpy()[self.rows[:count] if self.data.task == "node" else slice(count)]

    def marginals(self, count, seed=0):
        """Rows in which each feature is right, but they have nothing to do with each other or the edges."""
        x, random = self.data.x.numpy(), np.random.default_rng(seed)
        columns = 1 if self.data.task == "graph" else x.shape[1]
        return x[random.integers(len(x), size=(count, columns)), np.arange(x.shape[1])]

    def true_rows(self, query, answer):
        """Which rows of the answer are those of the undefended model."""
        return np.isclose(answer.probs, softmax(self.plain.logits(query), axis=1), atol=1e-4).all(1)

    def are_true(self, queries, answers):
        return all(self.true_rows(*each).all() for each in zip(queries, answers, strict=True))


class Host:
    """The whole service, without a socket."""

    def __init__(self, fitted, policy, settings):
        usual = {"defense": [fitted.name], "output": "probs", "rate": "off", "secret": "fixed"}
        self.service = Service(
            exact_settings(
                model=[fitted.folder], device="cpu", defenses={fitted.name: settings}, **usual | policy
            )
        )
        (self.card,), self._loop = self.service.cards.values(), asyncio.new_event_loop()
        self.run = self._loop.run_until_complete
        self.run(self.service.open())
        self.secret = self.service._models[self.card.name].secret

    def key(self):
        return Key(self)

    def close(self):
        self.run(self.service.store.close())
        self._loop.close()


class Key:
    def __init__(self, host):
        self._host, self._key = host, new_key()
        self.id = account_of(self._key)[:ID_LENGTH]
        host.run(host.service.store.add(self._key, "test"))

    def ask(self, query, retry=None):
        host = self._host
        return host.run(host.service.predict(account_of(self._key), host.card, query, retry))[0]

    def answers(self, queries):
        """To the queries in turn, until one is refused because the key is flagged."""
        answers = []
        with suppress(Flagged):
            answers.extend(map(self.ask, queries))
        return answers

    def http(self, method, path, **options):
        async def send():
            transport = httpx.ASGITransport(create_app(self._host.service, "admin"))
            headers = {"Authorization": f"Bearer {self._key}"}
            async with httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1") as client:
                return await client.request(method, path, headers=headers, **options)

        return self._host.run(send())

    def predict(self, x):
        return self.http("POST", f"/v1/models/{self._host.card.name}/predict", json={"x": x.tolist()})

    def clear(self):
        self._host.run(self._host.service.store.clear(self.id))

    @property
    def report(self):
        """What the operator sees."""
        return next(each for each in self._host.run(self._host.service.store.reports()) if each.id == self.id)

    @property
    def standing(self):
        return next(iter(self.report.suspicions), None)


def one_by_one(x):
    return [Query(row[None]) for row in x]
