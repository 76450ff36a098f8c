"""Which attacks a policy faces, and running them and the honest clients against it."""
