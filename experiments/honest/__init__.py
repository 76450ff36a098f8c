"""A simulation of many honest customers, to count how often `guard` flags them."""
