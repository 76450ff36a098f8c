"""Moved."""

from gmlaas_shared.protocol.connection import Connection

__all__ = ["Connection"]
