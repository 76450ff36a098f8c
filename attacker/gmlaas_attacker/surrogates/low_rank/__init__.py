"""A surrogate of a few latent features, trained on probes. `boundary` and `mimic` use it."""
