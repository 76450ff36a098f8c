"""Attacks that ask about another dataset."""
