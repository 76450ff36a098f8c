"""`gmlaas verify`: whether a model was trained on the answers that a tracing defense marked, and for which key."""

from gmlaas.verification.command import verify
from gmlaas.verification.stored import KeyItems, kept_items, stored_items
from gmlaas.verification.verdicts import Verdict, trace

__all__ = ["KeyItems", "Verdict", "kept_items", "stored_items", "trace", "verify"]
