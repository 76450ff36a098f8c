"""The HTTP layer: the connection, the application and its routes."""
