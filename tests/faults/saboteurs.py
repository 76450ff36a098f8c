"""Defenses that misbehave. A filter runs after the charge, which is the worst moment to fail."""

import os
import signal

import numpy as np

from gmlaas_server.defenses import Defense
from gmlaas_server.evidence import Evidence, Shelf, Watch, pack


class Dies(Defense, frozen=True):
    def filter(self, query, logits, context):
        os.kill(os.getpid(), signal.SIGKILL)


class Raises(Defense, frozen=True):
    def filter(self, query, logits, context):
        if query.rows == 13:
            raise RuntimeError("unlucky")
        return logits


class Hoards(Defense, frozen=True):
    """Offers a fingerprint of every row and a record of every request, and never flags a key."""

    def watch(self):
        return Watch(0.01, "log", 1, ("nothing",))

    def evidence(self, queries, secret):
        prints = (query.x[:, :2].copy().view("u8").ravel() for query in queries)
        return [Evidence(pack(each, np.zeros(len(each)), np.zeros(len(each), int))) for each in prints]

    def shelf(self):
        return Shelf(10_000)

    def records(self, query, context):
        return [query.x[0].tobytes()]
