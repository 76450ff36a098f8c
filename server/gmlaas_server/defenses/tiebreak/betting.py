"""The test: bet on each coin, knowing only what the suspect answered.

For a suspect that never saw a key's answers, each coin is fair, so each bet is. The wealth then has a mean of
at most 1, even if the key chose its questions, and when to stop, by earlier answers. So its inverse is a
p-value. A count of agreements would not allow for that.
"""

import math
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit, logsumexp

from gmlaas_server.defenses.tiebreak.ties import Tie
from gmlaas_server.defenses.tracing import Finding, Findings, Probed

Wealths = NDArray[np.float64]  # logarithms, one for each strategy

# Each strategy is a guess at a surrogate, and starts with the same wealth. A wrong guess only costs power.
# It repeats this share of the coins. On the other ties it leans to the victim's own answer this steeply.
REPEATED, STEEPNESS = (
    grid.reshape(-1, 1)
    for grid in np.meshgrid([0.04, 0.1, 0.2, 0.35, 0.5, 0.65, 0.8, 0.9, 0.97], [0, 1.5, 5])
)
UNSTAKED = 0.05  # of the wealth, on hosted items and on sent ones, so that junk in one cannot ruin the other
ONE_KEY = 0.85  # of the pooled wealth, which bets that one key was used. The rest bets on several,
SHARES_OF_KEYS = (0.2, 0.6, 0.99)  # that make up this share of all.


def bet(probed: Mapping[str, Probed], keys: int) -> Findings:
    by_key, all_parts, key_wealths = {}, [], []
    for key, (items, scores) in probed.items():
        ties = [Tie.of(item.note) for item in items]
        sides = np.array([tie.side_of(own) for tie, own in zip(ties, scores, strict=True)])
        coins = np.array([1 if tie.served_high else -1 for tie in ties])
        leads, hosted = np.array([tie.lead for tie in ties]), np.array([item.is_hosted for item in items])
        gains = np.log1p(_stakes(sides, leads) * sides * coins)
        parts = [gains[:, part].sum(1) for part in (hosted, ~hosted)]
        wealth = math.log(ONE_KEY) + sum(float(_staking(1 - UNSTAKED, _mean(part))) for part in parts)
        counts = {"ties": int((sides != 0).sum()), "ties_followed": int((sides == coins).sum())}
        words = "followed the coin on {ties_followed} of {ties} ties".format(**counts)
        by_key[key] = Finding(_p_value(wealth), counts, words)
        all_parts += parts
        key_wealths.append(wealth)
    one = logsumexp(key_wealths) - math.log(keys)
    several = _mean(np.array([_staking(share, np.array(all_parts)).sum(0) for share in SHARES_OF_KEYS]))
    return Findings(by_key, _p_value(np.logaddexp(one, math.log(1 - ONE_KEY) + several)))


def _stakes(sides: NDArray[np.int64], leads: NDArray[np.float64]) -> NDArray[np.float64]:
    """[strategies, ties]. An answer that goes against the victim's own says more about the coin."""
    anyway = expit(STEEPNESS * leads * sides)
    return np.asarray(REPEATED / (REPEATED + 2 * (1 - REPEATED) * anyway))


def _staking(share: float, wealths: Wealths | float) -> Wealths:
    return np.asarray(np.logaddexp(math.log(1 - share), math.log(share) + wealths))


def _mean(wealths: Wealths) -> float:
    return float(logsumexp(wealths)) - math.log(wealths.size)


def _p_value(wealth: float) -> float:
    return math.exp(-min(max(wealth, 0), 700))
