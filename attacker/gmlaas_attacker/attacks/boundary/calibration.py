"""The first queries, which find the scale of the features."""

from collections.abc import Callable
from dataclasses import replace

from gmlaas_attacker.attacks.boundary.sampler import Sampler, entropy
from gmlaas_attacker.queries.probes import NODES, AnsweredProbes, Probes, loops

OCTAVES = 16.0  # searched below the card's range
BISECTIONS = 4
PROBES_PER_SCALE = 5
ABOVE_KNEE = 6.0


def calibrate(sampler: Sampler, ask: Callable[[Probes, int], AnsweredProbes], budget: int) -> AnsweredProbes:
    """Set the sampler's scale above the knee, where labels are half collapsed to the one that biases give.

    Real data lies above the knee, or the victim would be useless. The variety of labels at each scale is
    compared with that at the largest and the smallest, since flipped labels never collapse to a fixed level.
    """
    count = min(PROBES_PER_SCALE, budget // (2 * NODES * (BISECTIONS + 2)))
    if not count:
        return ask(sampler.draw(loops(1)), min(budget, NODES))
    tried: list[AnsweredProbes] = []

    def variety(octave: float) -> float:
        sampler.scale = sampler.width * 2**-octave
        tried.append(ask(sampler.draw(loops(count), sampler.orthogonal(count)), count * NODES))
        # Shut out, so the scale moves towards the larger one, which had answers.
        if not tried[-1].asked.all():
            return 0.0
        labels, default = tried[-1].labels, tried[0].labels.flatten().mode().values
        # Entropy alone is not enough: a link model calls no small pair linked, and every large one.
        return entropy(labels) + float((labels != default).float().mean())

    large, small = 0.0, OCTAVES
    halfway = (variety(small) + variety(large)) / 2
    for _ in range(BISECTIONS):
        middle = (large + small) / 2
        large, small = (large, middle) if variety(middle) <= halfway else (middle, small)
    knee = sampler.width * 2 ** -((large + small) / 2)
    sampler.scale = min(ABOVE_KNEE * knee, sampler.width / 2)
    evidence = AnsweredProbes.join([each[each.answered] for each in tried])
    # The surrogate divides logits by scale, which would make the smallest probes count for everything.
    return replace(evidence, scale=evidence.scale.clamp(min=sampler.scale / 2))
