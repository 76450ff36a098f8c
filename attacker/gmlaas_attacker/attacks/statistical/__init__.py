"""Attacks that know the data's statistics, and use them to look like an honest client."""
