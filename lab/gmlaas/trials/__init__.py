"""One attack or honest client against one served model. Audits and experiments are made of these."""
