"""The honest clients of an audit: those that it makes up, the owner's own traffic, and what each loses."""
