"""Networks that are their owner's own code, as `gmlaas import` stores them."""

from typing import Literal

Returns = Literal["logits", "log-probs", "probs"]
