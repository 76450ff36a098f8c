"""The project's measurements: `studies/` defines them, `results/` stores them, and `tables` shows them."""
