"""Ways to make queries, which attacks share: from noise, from statistics, or from data in hand."""
