"""Defenses that fail. A filter runs after the charge, which is the worst moment."""

import os
import signal

from gmlaas_server.defenses import Defense


class Dies(Defense, frozen=True):
    def filter(self, query, logits, context):
        os.kill(os.getpid(), signal.SIGKILL)


class Raises(Defense, frozen=True):
    def filter(self, query, logits, context):
        if query.rows == 13:
            raise RuntimeError("unlucky")
        return logits
