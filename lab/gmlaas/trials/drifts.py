"""What may have happened to an honest client's features.

These are written apart from the drifts that `guard` is calibrated on, and many have no counterpart there.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from gmlaas_shared.datasets import Dataset
from gmlaas_shared.query import Floats, Query

Random = np.random.Generator
Drift = Callable[[Floats], Floats]


def drifts(data: Dataset, random: Random) -> dict[str, Drift]:
    """One customer's drifts: each draw of this picks other columns, factors and steps."""
    real = data.x.cpu().numpy()
    mean, deviation, (low, high) = real.mean(0), real.std(0), np.quantile(real[:5000], [0.05, 0.95], axis=0)
    width = np.ptp(real, axis=0)
    # Columns that vary matter more, so they are likelier to be the one that breaks.
    shares = (deviation / np.maximum(width, 1e-12)).astype(np.float64) ** 2
    column = np.arange(len(mean)) == random.choice(len(mean), p=shares / shares.sum())
    factor, factors = random.uniform(0.8, 1.2), random.uniform(0.8, 1.2, len(mean))
    far = random.choice([0.5, 2])
    swapped = np.arange(len(mean))
    two = random.choice(len(mean), min(2, int((shares > 0).sum())), replace=False, p=shares / shares.sum())
    swapped[two] = two[::-1]

    def normal(x: Floats) -> Floats:
        return random.standard_normal(x.shape, np.float32)

    def some(x: Floats, share: float) -> Floats:
        return np.asarray(random.random(x.shape, np.float32) < share, np.float32)

    def to_steps(x: Floats, step: Floats) -> Floats:
        steps: Floats = x / np.maximum(step, 1e-12)
        return np.asarray(np.round(steps) * step)

    return {
        "jitter of 1e-6": lambda x: x + 1e-6 * normal(x),
        "noise, 10% of each value": lambda x: x * (1 + 0.1 * normal(x)),
        "noise, 10% of a deviation": lambda x: x + 0.1 * deviation * normal(x),
        "scaled by 0.8 to 1.2": lambda x: x * factor,
        "rounded to 2 decimals": lambda x: x.round(2),
        "rounded to 1 decimal": lambda x: x.round(1),
        "rounded to whole numbers": lambda x: x.round(),
        "rounded to half a deviation": lambda x: to_steps(x, deviation / 2),
        "float16": lambda x: x.clip(-6e4, 6e4).astype(np.float16).astype(np.float32),
        "5% dropped": lambda x: x * (1 - some(x, 0.05)),
        "a column zeroed": lambda x: x * ~column,
        "a column in other units": lambda x: np.where(column, 1000 * x, x),
        "a column stuck at -1": lambda x: np.where(column, -1, x),
        "each column rescaled": lambda x: x * factors,
        "halved or doubled": lambda x: x * far,
        "offset by 5% of the range": lambda x: x + 0.05 * width,
        "clipped": lambda x: np.where(high > low, x.clip(low, high), x),
        "16 levels": lambda x: to_steps(x, width / 15),
        "0.5% of cells redrawn": lambda x: np.where(some(x, 0.005), real.min(0) + width * some(x, 0.5), x),
        "shrunk to the mean": lambda x: 0.8 * x + 0.2 * mean,
        "scaled, noisy and dropped": lambda x: (
            (factor * x + 0.1 * deviation * normal(x)) * (1 - some(x, 0.05))
        ),
        # These were not tried while the detector was designed.
        "each row rescaled by 0.5 to 2": lambda x: x * 2 ** random.uniform(-1, 1, (len(x), 1)),
        "two columns swapped": lambda x: x[:, swapped],
        "values to the power 0.8": lambda x: np.sign(x) * np.abs(x) ** 0.8,
        "heavy-tailed noise": lambda x: x + 0.1 * deviation * random.standard_t(2, x.shape),
        "10% of nodes blank": lambda x: x * (1 - some(x[:, :1], 0.1)),
    }


def changed(query: Query, drift: Drift, categories: tuple[int, ...] = ()) -> Query:
    """Coded columns stay as they are, since a server refuses any other value in them."""
    assert query.x is not None
    x = np.where(np.array(categories or 0) > 0, query.x, drift(query.x))
    return replace(query, x=x.astype(np.float32))
