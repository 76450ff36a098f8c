"""The cost, power and false accusations of tracing, for docs/results/tracing.md."""
