"""A user's own files as a dataset. They are only ever read. `formats` has one module for each file format."""
