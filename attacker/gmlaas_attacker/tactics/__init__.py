"""What stands between an attack and the server, and changes how its queries are sent."""
