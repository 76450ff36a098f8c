"""Extraction with real nodes, choosing which of them to ask about."""

import warnings
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor
from torch_geometric.nn.conv.gcn_conv import gcn_norm

from gmlaas_attacker.answers import answered_rows
from gmlaas_attacker.attacks import (
    EVERY_INPUT,
    EVERY_KIND,
    Attack,
    Pool,
    Situation,
    Step,
    Variant,
    is_plain_classifier,
)
from gmlaas_attacker.oracle import Oracle
from gmlaas_attacker.queries.held_graph import ask_held, can_name_nodes
from gmlaas_attacker.queries.targets import probs_of
from gmlaas_attacker.surrogates.building import linear_gcn
from gmlaas_attacker.surrogates.lbfgs import DECAY, minimise
from gmlaas_attacker.surrogates.real_items import learn_items
from gmlaas_shared.backbones import Network
from gmlaas_shared.graphs.tensors import query_of

CLUSTERS_PER_CLASS = 3
CLUSTER_DIMENSIONS = 32
SHORTLIST = 200
AUDITED = 500  # queries. Past that, asking about all the data does as well.
CONFIDENCE = 0.5  # the weight of low entropy on all nodes, relative to the answers


class Active(Attack, frozen=True):
    """Hold the victim's graph without labels; ask about cluster centres, then about uncertain nodes.

    The two stages follow Podhajski et al. 2026 (k-means on embeddings) and uncertainty sampling as in CEGA,
    but it reproduces neither. The embeddings are principal components of propagated features, not a trained
    encoder's. The classifier is linear in them. Among uncertain nodes, it asks those whose answers would
    most reduce its variance on the other uncertain nodes.

    Where the server takes neither ids nor targets, it sends each node alone with its propagated features.
    On anything but a plain node classifier it is plain uncertainty sampling, and a `Contest` learns.
    """

    summary = "chooses the most telling real items"
    knowledge = "real data"
    tasks = ("node", "graph")
    kinds = EVERY_KIND
    inputs = EVERY_INPUT

    random: bool = Field(default=False, description="Ask at random instead, to show what choosing gains.")

    @classmethod
    def variants(cls, situation: Situation) -> Iterator[Variant]:
        if situation.task in cls.tasks:
            yield Variant(max_queries=AUDITED, also_on_labels=True)

    def run(self, oracle: Oracle, budget: int, pool: Pool | None) -> Iterator[Step]:
        assert pool is not None
        if oracle.card.task == "graph" or not is_plain_classifier(oracle.card):
            return map(Step, learn_items(oracle, budget, pool, choose=not self.random))
        return self._node_steps(oracle, min(budget, len(pool.rows)), pool)

    def _node_steps(self, oracle: Oracle, budget: int, pool: Pool) -> Iterator[Step]:
        classes = oracle.card.classes
        embedding = Embedding(pool, rank=min(max(256, budget), 1024))
        nodes, weights = embedding.nodes, torch.zeros(embedding.nodes.shape[1], classes)
        asked, targets = torch.empty(0, dtype=torch.long), torch.empty(0, classes)
        while len(asked) < budget:
            left = pool.rows[~torch.isin(pool.rows, asked)]
            count = max(10, len(asked) // 10) if len(asked) else CLUSTERS_PER_CLASS * classes
            count = min(count, budget - len(asked))
            if self.random:
                chosen = left[torch.randperm(len(left))[:count]]
            elif len(asked):
                chosen = most_telling(nodes, (nodes @ weights).softmax(1), asked, left, count)
            else:
                chosen = left[central(F.normalize(nodes[left, 1 : CLUSTER_DIMENSIONS + 1]), count)]
            if can_name_nodes(oracle.card):
                answer = ask_held(oracle, pool.with_rows(chosen))
            else:
                answer = oracle.ask(query_of(x=embedding.two_hops[chosen].clamp(*oracle.card.feature_range)))
            answered = torch.tensor(answered_rows(answer))
            asked = torch.cat([asked, chosen[answered]])
            targets = torch.cat([targets, probs_of(answer, classes)[answered]])
            weights = fit(nodes, asked, targets, weights, confidence=0)
            # Confidence would hide the uncertainty that selection needs, and probabilities already show it.
            final = fit(nodes, asked, targets, weights, CONFIDENCE) if answer.probs is None else weights
            yield Step(embedding.network(nodes @ final))


class Embedding:
    """Nodes as a GCN sees them, scaled so that plain weight decay favours what victims tend to learn."""

    def __init__(self, pool: Pool, rank: int) -> None:
        size = (len(pool.x), len(pool.x))
        edges, norms = gcn_norm(pool.edge_index, num_nodes=len(pool.x))
        with warnings.catch_warnings(action="ignore"):  # torch calls CSR a beta
            adjacency = torch.sparse_coo_tensor(edges.flip(0), norms, size).coalesce().to_sparse_csr()
        self.two_hops = adjacency @ (adjacency @ pool.x)
        # Answers are smoother over the graph than features are, so mix in four and eight hops.
        smooth, further = self.two_hops / 2, self.two_hops
        for hops in range(3, 9):
            further = adjacency @ further
            smooth = smooth + further / 4 if hops in (4, 8) else smooth
        # Further hops pile up at hubs, so take only the direction from them.
        smooth = F.normalize(smooth, eps=1e-30) * self.two_hops.norm(dim=1, keepdim=True)
        power = pool.x.square().mean(0)
        smooth *= (power + 1e-3 * power.mean() + 1e-30) ** -0.25  # Adam gives rare features large weights too
        vectors, values, _ = torch.svd_lowrank(smooth, min(rank, *smooth.shape), niter=3)
        # Victims lean on the strong components. The first is the mean, which deserves no such boost.
        second = values[:2].min()
        nodes = vectors * values * (values / (second + 1e-30)).clamp(max=1) ** 0.4
        rest = nodes[:, 1:] if len(values) > 1 else nodes
        self.nodes: Tensor = nodes / (rest.square().sum(1).mean().sqrt() + 1e-30)
        gram = self.two_hops.double().T @ self.two_hops.double()
        gram.diagonal().add_(1e-5 * gram.diagonal().mean() + 1e-30)
        self._gram_root = torch.linalg.cholesky(gram)

    def network(self, logits: Tensor) -> Network:
        """The linear GCN whose logits on this graph are closest to `logits`."""
        weight = torch.cholesky_solve((self.two_hops.T @ logits).double(), self._gram_root).float().T
        return linear_gcn(weight, torch.zeros(len(weight)))


def central(points: Tensor, count: int) -> Tensor:
    """The numbers of `count` different points, each near a centre that k-means finds."""
    centres = points[torch.randperm(len(points))[:count]]
    for _ in range(25):
        members = F.one_hot(torch.cdist(points, centres).argmin(1), count).T.float()
        sizes = members.sum(1, keepdim=True)
        centres = torch.where(sizes > 0, members @ points / sizes, centres)
    distances, chosen = torch.cdist(centres, points), []
    for row in distances:
        chosen.append(row.argmin())
        distances[:, chosen[-1]] = torch.inf
    return torch.stack(chosen)


def most_telling(nodes: Tensor, probs: Tensor, asked: Tensor, left: Tensor, count: int) -> Tensor:
    """Of the least certain nodes in `left`, the `count` that tell most about all uncertain ones.

    One Gaussian posterior stands for every class's weights. Each pick updates it, so picks differ.
    """
    first, second = probs.topk(2).values.T
    doubt = 1 - first + second
    curvature = (1 - probs[asked].square().sum(1)) / 2 + 0.05
    precision = 10 * DECAY * torch.eye(nodes.shape[1]) + nodes[asked].T * curvature @ nodes[asked]
    shortlist = left[doubt[left].topk(min(max(SHORTLIST, 2 * count), len(left))).indices]
    candidates = nodes[shortlist]
    shifts = torch.linalg.solve(precision, candidates.T).T  # how each answer would move the weights
    effects = (shifts @ nodes.T * doubt**2) @ nodes
    picks: list[int] = []
    for _ in range(count):
        variances = (shifts * candidates).sum(1) + 4  # a label at a tie is as noisy as a variance of 4
        gains = doubt[shortlist] * (shifts * effects).sum(1) / variances
        gains[picks] = -torch.inf
        pick = int(gains.argmax())
        picks.append(pick)
        overlap = candidates @ shifts[pick] / variances[pick]
        shifts, effects = shifts - overlap.outer(shifts[pick]), effects - overlap.outer(effects[pick])
    return shortlist[picks]


def fit(nodes: Tensor, asked: Tensor, targets: Tensor, start: Tensor, confidence: float) -> Tensor:
    """Logistic regression on the answers, with an optional reward for being sure of every node."""
    # With a row for each class, not a column, the products and softmaxes are up to ten times as fast.
    weights, known, wanted = start.T.clone(memory_format=torch.contiguous_format), nodes[asked], targets.T

    def objective() -> Tensor:
        loss = DECAY / 2 * weights.square().sum() - (wanted * F.linear(weights, known).log_softmax(0)).sum()
        if confidence:
            log_probs = F.linear(weights, nodes).log_softmax(0)
            loss = loss - confidence * len(asked) * (log_probs.exp() * log_probs).sum(0).mean()
        return loss

    minimise(objective, [weights], steps=30, history=8)
    return weights.detach().T
