"""`gmlaas audit`. `run` is the command, and `procedure` the order of its steps.

`measuring` attacks policies, `judging` draws conclusions, and `page` renders the `report`.
"""
