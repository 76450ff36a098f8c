"""Model folders, and the owner's own code that an imported one holds."""
