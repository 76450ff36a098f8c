"""`gmlaas verify`: whether a model was trained on answers that a tracing defense marked, and whose."""

from gmlaas.verification.command import verify
from gmlaas.verification.stored import KeyItems, kept_items, stored_items
from gmlaas.verification.verdicts import Verdict, trace

__all__ = ["KeyItems", "Verdict", "kept_items", "stored_items", "trace", "verify"]
