"""The one graph type. `base` has its fields and operations; `Graph` holds tensors, and `Query` arrays."""
