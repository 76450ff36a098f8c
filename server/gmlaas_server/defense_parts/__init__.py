"""What several defenses are built from, and where their fits are stored."""
