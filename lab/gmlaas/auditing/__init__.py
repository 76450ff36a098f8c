"""`gmlaas audit`. `run` is the command, and `procedure` the order of its steps.

`measuring` attacks policies and sends them `customers`, `judging` draws conclusions, and `page` renders the
`report`.
"""
