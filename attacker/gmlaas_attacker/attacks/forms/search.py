"""Finding each feature's scale from answers alone."""

import torch
import torch.nn.functional as F
from torch import Tensor

from gmlaas_attacker.oracle import Oracle
from gmlaas_attacker.queries.targets import ask_probs
from gmlaas_attacker.surrogates.lbfgs import fit_classifier
from gmlaas_attacker.surrogates.scales import FeatureScales
from gmlaas_shared.graphs.tensors import query_of

ROUNDS = 12
STRIDE = 4.0  # the factor by which a scale may move in a round
FAINT = 0.12  # the quantile of the columns' influence to which the others are brought
COLLAPSED = 0.75  # the share of one label at which the noise is too quiet
BOOST = 1.5  # at the end. A column with little influence holds the others below their true scales.


def search(oracle: Oracle, budget: int, bounds: tuple[float, float]) -> FeatureScales:
    """Ask about noise around zero, and quieten the columns that decide its labels until all count alike.

    The centre is then the nearest point at which the classes tie, since real data has every class.
    """
    card = oracle.card
    low, high = card.feature_range
    widest = (min(high - low, card.limits.max_magnitude) or 1.0) / 6
    origin = torch.full([card.features], min(max(0.0, low), high))
    centre, scale, asked, answers = origin, torch.full_like(origin, widest), [], []
    for _ in range(ROUNDS * (budget >= ROUNDS)):
        asked.append((origin + scale * torch.randn(budget // ROUNDS, card.features)).clamp(*bounds))
        answers.append(ask_probs(oracle, query_of(x=asked[-1])))
        z = (torch.cat(asked) - origin) / scale
        # Rows from louder rounds would count for everything. Shrinking a row keeps its label.
        z = F.pad(z, (0, 1), value=1) / z.square().mean(1, keepdim=True).sqrt().clamp(min=1)
        (weight,) = fit_classifier(z / 5, torch.cat(answers))
        weight, bias = weight[:, :-1], weight[:, -1]
        centre, influence = origin + scale * _to_tie(weight, bias), weight.norm(dim=0) + 1e-9
        wanted = influence.quantile(0.5 if answers[-1].mean(0).max() > COLLAPSED else FAINT)
        scale = (scale * (wanted / influence).clamp(1 / STRIDE, STRIDE)).clamp(max=widest)
    # Some column spans the card's range.
    return FeatureScales(centre.clamp(low, high), BOOST * widest * scale / scale.max())


def _to_tie(weight: Tensor, bias: Tensor) -> Tensor:
    gram = weight @ weight.T
    ridge = (0.05 * gram.diagonal().mean() + 1e-9) * torch.eye(len(gram))
    return -weight.T @ torch.linalg.solve(gram + ridge, bias - bias.mean())  # type: ignore[no-any-return]
