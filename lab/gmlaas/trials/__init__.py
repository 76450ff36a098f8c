"""One attack or honest client against one served victim. Audits and experiments are made of these.

`hosting` serves the victim, `runner` attacks it, `honest` asks as a real client would, and `processes`
gives each of them a process of its own. `pools` holds an attacker's data, and `evaluation` scores a run.
"""
