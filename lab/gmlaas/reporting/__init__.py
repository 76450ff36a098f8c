"""Progress and plots."""
