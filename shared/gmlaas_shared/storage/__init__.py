"""Writing folders safely: whole or absent, by one writer, with checksums."""
