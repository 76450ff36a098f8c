"""Moved."""

from gmlaas_shared.protocol.waiting import ThrottledTooLong

__all__ = ["ThrottledTooLong"]
