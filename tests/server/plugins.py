"""Defenses that tests name as `tests.server.plugins:Class`."""

import numpy as np

from gmlaas_server.defenses import Defense
from gmlaas_server.evidence import Evidence, Watch, pack
from gmlaas_server.inference.predictor import Predictor


class Odd(Defense, frozen=True):
    """A few odd ids flag a key."""

    def watch(self):
        return Watch(0.01, "log", 1, ("even ids", "<b>odd</b> ids"))

    def evidence(self, queries, secret):
        ids = (np.empty(0, int) if query.nodes is None else query.nodes for query in queries)
        return [Evidence(pack(own.astype("u8") << 16, own % 2 * 2.5 - 0.25, own % 2)) for own in ids]


class Sharpens(Defense, frozen=True):
    """In place, and without changing a label."""

    def filter(self, query, logits, context):
        logits *= 2
        return logits


class Shifts(Defense, frozen=True):
    """Other logits, but the same probabilities."""

    def filter(self, query, logits, context):
        return logits + 1


class Replaces(Defense, frozen=True):
    """With a model that is wrong wherever the victim says 0."""

    _victim: Predictor

    def attach(self, victim, state):
        self._victim = victim

    def replacement(self):
        return _NeverZero(self._victim.network, self._victim.data)


class _NeverZero(Predictor):
    def logits(self, query):
        logits = super().logits(query)
        logits[:, 0] = np.where(logits.argmax(1) == 0, -100, logits[:, 0])
        return logits
