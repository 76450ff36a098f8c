"""The models that attacks train, and the trainers that they share."""
