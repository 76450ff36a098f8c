"""Attacks that assume neither the architecture nor the scale of any feature."""
