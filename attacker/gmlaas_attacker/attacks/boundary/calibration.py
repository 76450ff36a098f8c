"""The first queries, which find the scale of the features."""

from collections.abc import Callable
from dataclasses import replace

from gmlaas_attacker.attacks.boundary.sampler import Sampler, entropy
from gmlaas_attacker.queries.probes import NODES, AnsweredProbes, Probes, loops

OCTAVES = 16.0  # searched below the card's range
BISECTIONS = 4
PROBES_PER_RUNG = 5
ABOVE_KNEE = 6.0


def calibrate(sampler: Sampler, ask: Callable[[Probes, int], AnsweredProbes], budget: int) -> AnsweredProbes:
    """Set the sampler's scale above the knee, where labels are half collapsed to the one that biases give.

    Real data lies above the knee, or the victim would be useless. A rung is compared with the two ends of
    the search, not with a fixed level, because flipped labels never collapse.
    """
    count = min(PROBES_PER_RUNG, budget // (2 * NODES * (BISECTIONS + 2)))
    if not count:
        return ask(sampler.draw(loops(1)), min(budget, NODES))
    rungs: list[AnsweredProbes] = []

    def variety(octave: float) -> float:
        sampler.scale = sampler.width * 2**-octave
        rungs.append(ask(sampler.draw(loops(count), sampler.orthogonal(count)), count * NODES))
        # Shut out, so the scale moves towards the louder rung, which had answers.
        if not rungs[-1].asked.all():
            return 0.0
        labels, default = rungs[-1].labels, rungs[0].labels.flatten().mode().values
        # Entropy alone is not enough: a link model calls all quiet pairs strangers and all loud ones linked.
        return entropy(labels) + float((labels != default).float().mean())

    loud, quiet = 0.0, OCTAVES
    halfway = (variety(quiet) + variety(loud)) / 2
    for _ in range(BISECTIONS):
        middle = (loud + quiet) / 2
        loud, quiet = (loud, middle) if variety(middle) <= halfway else (middle, quiet)
    knee = sampler.width * 2 ** -((loud + quiet) / 2)
    sampler.scale = min(ABOVE_KNEE * knee, sampler.width / 2)
    evidence = AnsweredProbes.join([rung[rung.answered] for rung in rungs])
    # The surrogate divides logits by scale, which would make the quietest probes count for everything.
    return replace(evidence, scale=evidence.scale.clamp(min=sampler.scale / 2))
