"""Moved to gmlaas_attacker.surrogates."""

from gmlaas_attacker.surrogates.building import build_network


class Recipe:
    network = staticmethod(build_network)
