"""Data-free extraction by asking where the surrogate's classes tie. docs/boundary.md has the method."""

from gmlaas_attacker.attacks.boundary.attack import Boundary, Noise

__all__ = ["Boundary", "Noise"]
