"""What the measurements mean: figures, the recommendation, and what stays unknown."""
