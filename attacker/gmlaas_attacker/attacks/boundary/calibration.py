"""The first queries, which find the scale of the features."""

from collections.abc import Callable
from dataclasses import replace
from functools import reduce

import torch
from torch import Tensor

from gmlaas_attacker.attacks.boundary.probes import NODES, Evidence, Probes, loops
from gmlaas_attacker.attacks.boundary.sampler import Sampler

OCTAVES = 16.0  # searched below the card's range
BISECTIONS = 4
PROBES_PER_RUNG = 5


def calibrate(sampler: Sampler, ask: Callable[[Probes, int], Evidence], budget: int) -> Evidence:
    """Set the sampler's scale a little above the knee, where the victim's biases decide half the labels.

    Real data lies above the knee, or the victim would be useless. Shares are compared with those at the
    two ends of the search, not with fixed levels, because flipped labels never collapse to one class.
    """
    count = min(PROBES_PER_RUNG, budget // (2 * NODES * (BISECTIONS + 2)))
    if not count:
        return ask(sampler.draw(loops(1), sampler.orthogonal(1)), min(budget, NODES))
    rungs: list[Evidence] = []

    def labels_at(octave: float) -> Tensor:
        sampler.scale = sampler.width * 2**-octave
        rungs.append(ask(sampler.draw(loops(count), sampler.orthogonal(count)), count * NODES))
        return rungs[-1].labels.flatten()

    loud, quiet = 0.0, OCTAVES
    at_quiet, at_loud = labels_at(quiet), labels_at(loud)
    default = at_quiet.bincount().argmax()
    halfway = (torch.cat([at_quiet, at_loud]) == default).float().mean()
    for _ in range(BISECTIONS):
        middle = (loud + quiet) / 2
        collapsed = (labels_at(middle) == default).float().mean() > halfway
        loud, quiet = (loud, middle) if collapsed else (middle, quiet)
    knee = sampler.width * 2 ** -((loud + quiet) / 2)
    sampler.scale = min(10 * knee, sampler.width / 2)
    evidence = reduce(Evidence.__add__, rungs)
    # The surrogate divides logits by scale, which would make the quietest probes count for everything.
    return replace(evidence, scale=evidence.scale.clamp(min=sampler.scale / 2))
