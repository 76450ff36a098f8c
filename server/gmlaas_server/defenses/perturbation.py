"""RandP, P-poison and GRAD²: three ways to spend an L1 budget on an answer's probabilities."""

import hmac
import threading

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from pydantic import Field, PositiveFloat, PositiveInt
from scipy.special import log_softmax, ndtri, softmax

from gmlaas_server.defense_parts.finetuning import proxy_of
from gmlaas_server.defense_parts.outliers import draw_outliers
from gmlaas_server.defenses.base import Context, Defense, State
from gmlaas_server.inference.predictor import Predictor
from gmlaas_server.offline.seeds import seeded
from gmlaas_server.offline.training import descend
from gmlaas_shared.graphs.tensors import Graph
from gmlaas_shared.query import Floats, Query

Probs = NDArray[np.float64]

TINY = 1e-30  # stands for a probability of zero, whose logit would be infinite
LEAD = 0.01  # the share of its lead that a kept label keeps
STEP = 1e-4  # of the central difference
_DRAWING = threading.Lock()  # a server's threads share torch's random state


class Perturbation(Defense, frozen=True):
    """Moves each row of probabilities towards a goal, as far as `budget` allows in L1 distance.

    With two classes a budget of 1 can overturn every label, so by default the move also stops before the
    label would change. A server that gives only labels is then not defended at all.
    """

    needs_scores = True
    judges_keys = False
    adjustable = frozenset({"budget", "keep_label"})

    budget: float = Field(default=1.0, ge=0, le=2, description="How far a row may move, in L1 distance.")
    keep_label: bool = Field(default=True, description="Stop before the label would change.")

    def goal(self, query: Query, probs: Probs, context: Context) -> Probs:
        raise NotImplementedError

    def filter(self, query: Query, logits: Floats, context: Context) -> Floats:
        probs = softmax(logits.astype(np.float64), axis=1)
        move = self.goal(query, probs, context) - probs
        distance: Probs = np.abs(move).sum(1, keepdims=True)
        affordable: Probs = self.budget / np.maximum(distance, TINY)
        share: Probs = np.minimum(1, affordable)
        if self.keep_label:
            top = logits.argmax(1)[:, None]
            lead = np.take_along_axis(probs, top, 1) - probs
            gain = move - np.take_along_axis(move, top, 1)
            ties = np.divide((1 - LEAD) * lead, gain, out=np.ones_like(lead), where=gain > 0)
            share = np.minimum(share, ties.min(1, keepdims=True))
        moved: Probs = np.maximum(probs + share * move, TINY)
        return np.asarray(np.log(moved), np.float32)


class RandP(Perturbation, frozen=True):
    """The random baseline of Orekondy et al. (ICLR 2020): Gaussian noise on the logits, within the budget.

    Differences: a move past the budget is shortened along its line, not projected and renormalised, which
    could pass the budget again; and the noise is keyed by the item, so repeats agree.
    """

    summary = "adds random noise to the probabilities"
    needs = "answers"

    deviation: PositiveFloat = Field(default=5.0, description="Of the noise on the logits.")

    def goal(self, query: Query, probs: Probs, context: Context) -> Probs:
        # The first draw seeds as many more as there are classes (splitmix64).
        z = (context.draws(query)[:, :1] * 2**53).astype(np.uint64)
        z = z + np.arange(1, probs.shape[1] + 1, dtype=np.uint64) * 0x9E3779B97F4A7C15
        z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9
        z = (z ^ z >> 27) * 0x94D049BB133111EB
        z = (z ^ z >> 31) >> 12
        noise: Probs = ndtri((z + 0.5) / 2**52)
        log_probs: Probs = np.log(np.maximum(probs, TINY))
        return np.asarray(softmax(log_probs + self.deviation * noise, axis=1))


class PredictionPoisoning(Perturbation, frozen=True):
    """P-poison, or MAD (Orekondy et al., ICLR 2020): move towards the one-hot answer whose gradient, on the
    last layer of an untrained proxy, turns furthest from the true answer's.

    For a proxy that says `p`, an answer `y` gives that layer the gradient `(p - y)` times the layer's input.
    The input cancels from the angle, so one forward pass does the work of the paper's Jacobian.

    Differences: the proxy has a built-in victim's architecture. `keep_label` shortens the move, where the
    paper's MAD-argmax searches the corners of the region that keeps the label.
    """

    summary = "moves the probabilities so as to turn a surrogate's gradient away from the true one"
    randomised = False

    _victim: Predictor
    _proxies: dict[bytes, Predictor]  # by the secret that each was drawn from

    def attach(self, victim: Predictor, state: State) -> None:
        self._victim, self._proxies = victim, {}

    def proxy(self, secret: bytes) -> Predictor:
        """The same on every replica, and private: a client that could rebuild it could undo the move."""
        with _DRAWING:
            if secret not in self._proxies:
                seed = int.from_bytes(hmac.digest(secret, b"p-poison proxy", "sha256")[:8])
                with seeded(seed):
                    self._proxies[secret] = Predictor(proxy_of(self._victim), self._victim.data)
            return self._proxies[secret]

    def goal(self, query: Query, probs: Probs, context: Context) -> Probs:
        proxy = softmax(self.proxy(context.secret).logits(query).astype(np.float64), axis=1)
        true = probs - proxy
        inner = true - (true * proxy).sum(1, keepdims=True)
        squares: Probs = 1 - 2 * proxy + (proxy**2).sum(1, keepdims=True)
        lengths: Probs = np.sqrt(np.maximum(squares, TINY))
        return np.asarray((inner / lengths).argmin(1)[:, None] == np.arange(probs.shape[1]), np.float64)


class GradientRedirection(Perturbation, frozen=True):
    """GRAD² (Mazeika et al., ICML 2022): steer a proxy's gradient towards the all-ones vector. Each class is
    scored by the sum of its log-probability's gradient over all parameters, and half of the budget moves
    from the lowest-scored classes to the highest.

    Differences: the proxy has a built-in victim's architecture, and is distilled briefly on the defender's
    outliers, not on the attacker's queries. The scores are a central difference, not a double backward pass.
    """

    summary = "moves the probabilities so as to steer a surrogate's gradient in one fixed direction"
    plain_inputs_only = True
    randomised = False

    steps: PositiveInt = Field(default=60, description="Training steps of the proxy.")

    _shifted: list[Predictor]

    def fit(self, victim: Predictor, pool: Graph | None) -> State:
        proxy = proxy_of(victim)

        def loss(step: int) -> torch.Tensor:
            outliers = draw_outliers(victim.data, pool)
            with torch.no_grad():
                answers = outliers.logits(victim.network).softmax(1)
            return F.cross_entropy(outliers.logits(proxy), answers)

        descend(torch.optim.Adam(proxy.parameters(), lr=3e-3), loss, self.steps)
        return proxy.state_dict()

    def attach(self, victim: Predictor, state: State) -> None:
        self._shifted = [Predictor(proxy_of(victim, state), victim.data) for _ in range(2)]
        for predictor, shift in zip(self._shifted, (STEP, -STEP), strict=True):
            for weight in predictor.network.parameters():
                weight.detach().add_(shift)

    def scores(self, query: Query) -> Probs:
        above, below = (log_softmax(each.logits(query).astype(np.float64), axis=1) for each in self._shifted)
        return np.asarray((above - below) / (2 * STEP))

    def goal(self, query: Query, probs: Probs, context: Context) -> Probs:
        order = self.scores(query).argsort(1)
        givers = np.take_along_axis(probs, order[:, :-1], 1)
        given = np.diff(np.minimum(givers.cumsum(1), self.budget / 2), axis=1, prepend=0)
        move = np.empty_like(probs)
        np.put_along_axis(move, order, np.hstack([-given, given.sum(1, keepdims=True)]), 1)
        return probs + move
