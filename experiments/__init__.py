"""The project's own measurements: `studies/` defines them, `results/` stores them, and `tables` shows them."""
