"""`gmlaas audit`. `run` measures; `page` renders a stored report, and needs no torch."""
