"""TRIDENT and its baselines, which share their settings so that all are tuned over one space."""
