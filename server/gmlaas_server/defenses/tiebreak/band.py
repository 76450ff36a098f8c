"""How close two answers must be to count as a tie."""

import math

import numpy as np
import torch
from torch import Tensor

from gmlaas_server.defenses.tiebreak.ties import gaps
from gmlaas_server.inference.predictor import Predictor
from gmlaas_shared.outputs import output_kind

WIDEST = 1.0  # in logits, or odds of 73 to 27, however few of the owner's items come that close
GRAPHS = 256  # in one pass
SCALES = torch.logspace(-2, 1, 61).tolist()


def fit_band(victim: Predictor, max_loss: float, max_changed: float) -> dict[str, float]:
    """The widest band that meets both limits on items that the victim was neither trained nor tested on.

    Also the share of those items whose answer it changes, and the accuracy that it costs, both on average.
    """
    data, multi_label = victim.data, victim.network.spec.kind == "labels"
    logits = own_logits(victim, data.rows_except(torch.cat([data.train, data.test])))
    # Too few labelled items are ties to measure the loss on. Calibrated probabilities predict it.
    calibrated = logits * _calibration(victim)
    if multi_label:
        costs = (calibrated.abs().amin(1) / 2).tanh() / logits.shape[1]
    else:
        first, second = calibrated.softmax(1).topk(2).values.T
        costs = first - second
    own = gaps(logits.cpu().numpy(), multi_label)
    order, counts = own.argsort(), np.arange(len(own) + 1)
    losses = np.cumulative_sum(costs.cpu().numpy()[order], include_initial=True) / (
        2 * len(own)
    )  # half change
    allowed = min(2 * max_changed * len(own), float(np.interp(max_loss, losses, counts)))
    # One standard deviation fewer, as other items will differ from these.
    allowed = max(allowed - math.sqrt(allowed), allowed / 2)
    # Slightly less, so that no item lies on the edge, where rounding would decide.
    band = min(WIDEST, 0.999 * float(np.interp(allowed, counts, np.insert(own[order], 0, 0))))
    tied = int((own < band).sum())
    return {"band": band, "changed": tied / (2 * len(own)), "loss": float(losses[tied])}


@torch.no_grad()
def own_logits(victim: Predictor, rows: Tensor) -> Tensor:
    """Of these rows of the owner's data."""
    parts = rows.split(GRAPHS) if victim.data.task == "graph" else [rows]
    return torch.cat([victim.data.select(part).logits(victim.network) for part in parts])


def _calibration(victim: Predictor) -> float:
    """The factor on the logits that best explains the validation labels."""
    data, kind = victim.data, output_kind(victim.network.spec)
    logits = own_logits(victim, data.val)
    return float(min(SCALES, key=lambda scale: float(kind.loss(logits * scale, data.y[data.val]))))
