"""The provider: HTTP routes, keys and metering, inference, defenses and victim training."""
