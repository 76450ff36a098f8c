"""The provider's commands that make a model folder or add to one: train, import and defend."""
