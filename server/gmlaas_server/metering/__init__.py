"""Keys, their limits and their counts. One atomic script charges each request."""
