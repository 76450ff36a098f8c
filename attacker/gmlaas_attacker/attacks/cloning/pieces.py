"""Moved to gmlaas_attacker.queries.pieces."""

from gmlaas_attacker.queries.pieces import NODES

__all__ = ["NODES"]
