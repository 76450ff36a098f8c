"""Data-free extraction by asking where the surrogate's classes tie."""
