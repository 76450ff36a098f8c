"""What the measurements mean: levels, prices, the recommendation, and what stays unknown."""
