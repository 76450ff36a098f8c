"""What travels between a server and its clients: tensors, keys and the operator's reports."""
