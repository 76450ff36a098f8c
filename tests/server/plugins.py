"""Defenses that tests name as `tests.server.plugins:Class`."""

from gmlaas_server.defenses import Defense
from gmlaas_server.evidence import Evidence, Watch, pack


class Odd(Defense, frozen=True):
    """Four odd ids flag a key."""

    def watch(self):
        return Watch(0.01, "log", 1, ("even ids", "<b>odd</b> ids"))

    def evidence(self, queries, secret):
        ids = (query.nodes for query in queries)
        return [Evidence(pack(own.astype("u8") << 16, own % 2 * 2.5 - 0.25, own % 2)) for own in ids]
