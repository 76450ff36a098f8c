"""How a query reaches a server."""
