"""Several forms of copy of a node model, fitted on the same answers."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch_geometric.nn.conv.gcn_conv import gcn_norm

from gmlaas_attacker.attacks.base import Step
from gmlaas_attacker.attacks.forms.columns import Columns
from gmlaas_attacker.surrogates.export import linear_gcn
from gmlaas_shared.backbones import Network, Spec
from gmlaas_shared.backbones.adjacency import Adjacency

HELD_OUT = 4  # every fourth answer judges the forms
DECAY = 0.02  # against the summed loss
ENOUGH = 200  # answers, for a hidden layer


class Form(NamedTuple):
    mixes: list[list[float]]  # each input, as a mix of a node's features and their means over 1 and 2 hops
    hidden: int = 0


# In order of preference. The last has no mixes, since it weighs neighbours by their degrees.
FORMS = {
    "features": Form([[1, 0, 0]]),
    "smoothed": Form([[0.4, 0.4, 0.4]]),
    "sage": Form([[1, 0, 0], [0, 0.7, 0], [0, 0, 0.5]]),
    "deep": Form([[1, 0, 0], [0, 1, 0]], hidden=16),
    "gcn": Form([]),
}


def best_copy(x: Tensor, edge_index: Tensor, rows: Tensor, answers: Tensor, columns: Columns) -> Step:
    """The form that best predicts held-out answers, fitted again on all. `rows` are the asked nodes."""
    answered = answers.any(1)
    rows, answers = rows[answered], answers[answered]
    mean = Adjacency(edge_index[0], edge_index[1], len(x)).averaging()
    # The constant column tells a node without neighbours from one with average neighbours.
    own = F.pad(columns.standard(x), (0, 1), value=1)
    near = mean @ own
    hops = torch.stack([own[rows], near[rows], (mean @ near)[rows]], 1)
    edges, norms = gcn_norm(edge_index, num_nodes=len(x))
    normalised = Adjacency(edges[0], edges[1], len(x), norms)
    # A GCN has no layer before it mixes nodes, so it can only be centred afterwards.
    mixed = columns.standard((normalised @ (normalised @ x))[rows])
    inputs = {
        name: (hops.new_tensor(form.mixes) @ hops).flatten(1) if form.mixes else F.pad(mixed, (0, 1), value=1)
        for name, form in FORMS.items()
        if not form.hidden or len(rows) >= ENOUGH
    }
    held, losses = torch.arange(len(rows)) % HELD_OUT == HELD_OUT - 1, {}
    for name, z in inputs.items():
        probs = _logits(z[held], fitted(z[~held], answers[~held], FORMS[name].hidden)).softmax(1)
        losses[name] = float((probs - answers[held]).square().sum())  # one confident error must not decide
    name = min(losses, key=losses.__getitem__)
    layers = fitted(inputs[name], answers, FORMS[name].hidden)
    if FORMS[name].mixes:
        return Step(_sage(FORMS[name], layers, columns), {f"form {name}": 1})
    return Step(linear_gcn(*columns.folded(layers[0][:, :-1], layers[0][:, -1])), {f"form {name}": 1})


def fitted(z: Tensor, answers: Tensor, hidden: int = 0) -> list[Tensor]:
    """The weights of logistic regression, or of two layers."""
    classes = answers.shape[1]
    if hidden:
        layers = [torch.randn(hidden, z.shape[1]) / z.shape[1] ** 0.5, torch.randn(classes, hidden) / hidden]
    else:
        layers = [torch.zeros(classes, z.shape[1])]
    optimiser = torch.optim.LBFGS(
        [layer.requires_grad_() for layer in layers],
        max_iter=60 if hidden else 25,
        history_size=6,
        line_search_fn="strong_wolfe",
    )

    def objective() -> Tensor:
        optimiser.zero_grad()
        loss = F.cross_entropy(_logits(z, layers), answers, reduction="sum")
        loss = loss + DECAY * (5 if hidden else 0.5) * sum(layer.square().sum() for layer in layers)
        loss.backward()
        return loss

    optimiser.step(objective)
    return [layer.detach() for layer in layers]


def _logits(z: Tensor, layers: list[Tensor]) -> Tensor:
    h = F.linear(layers[0], z)  # with a row for each unit, the products are several times as fast
    return (layers[1] @ h.relu() if len(layers) > 1 else h).T


def _sage(form: Form, layers: list[Tensor], columns: Columns) -> Network:
    """Four layers: standardise and project, average twice, and classify.

    A value passes a ReLU as relu(a) - relu(-a). The layers hold `a0, a1, a2`, then `a0, a1 + mean(a2)`,
    and then `a0 + mean(a1 + mean(a2))`.
    """
    units, features = len(layers[0]), len(columns.scale)
    by_hop = torch.einsum(
        "mh,umf->huf", torch.tensor(form.mixes).float(), layers[0].view(units, -1, features + 1)
    )
    weight, bias = columns.folded(by_hop.flatten(0, 1)[:, :-1], by_hop.flatten(0, 1)[:, -1])
    signs = torch.tensor([[1.0, -1], [-1, 1]])

    def moved(*moves: tuple[int, int]) -> Tensor:
        blocks = torch.zeros(3, 3)
        for target, source in moves:
            blocks[target, source] = 1
        return torch.kron(signs, torch.kron(blocks, torch.eye(units)))

    head = F.pad(layers[1], (0, 5 * units)) if form.hidden else moved((0, 0))[:units]
    first = torch.cat([weight, -weight])
    convs = [  # the weights on a node itself, and on the mean of its neighbours
        (first, 0 * first),
        (moved((0, 0), (1, 1)), moved((1, 2))),
        (moved((0, 0)), moved((0, 1))),
        (head, 0 * head),
    ]
    state: dict[str, Tensor] = {}
    for depth, (own, near) in enumerate(convs):
        offset = torch.zeros(len(own)) if depth else torch.cat([bias, -bias])
        parts = {"lin_r.weight": own, "lin_l.weight": near, "lin_l.bias": offset}
        state |= {f"encoder.convs.{depth}.{name}": part for name, part in parts.items()}
    sizes = {"features": features, "classes": len(head), "hidden": 6 * units, "layers": len(convs)}
    network = Network(Spec(task="node", arch="sage", **sizes))
    network.load_state_dict(state)
    return network.eval()
