"""The client: the Oracle, its HTTP transport, the query journal and the attacks."""
