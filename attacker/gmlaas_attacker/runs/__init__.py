"""Running an attack into a folder from which it can resume."""
