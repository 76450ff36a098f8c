"""Several forms of surrogate on standardised features, of which held-out answers choose one."""
