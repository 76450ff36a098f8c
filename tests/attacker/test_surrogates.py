"""The surrogates that attacks share."""

import pytest
import torch
import torch.nn.functional as F

from gmlaas_attacker.surrogates.forms import networks
from gmlaas_attacker.surrogates.forms.nodes import MIXTURES, as_sage
from gmlaas_attacker.surrogates.forms.selection import best_form
from gmlaas_attacker.surrogates.lbfgs import classify
from gmlaas_attacker.surrogates.scales import FeatureScales
from gmlaas_shared.backbones import Spec
from gmlaas_shared.graphs.tensors import Graph

SCALES = torch.tensor([1.0, 1, 10, 100, 1000, 1])


@pytest.mark.parametrize("name", [name for name, mixture in MIXTURES.items() if mixture.mixes])
def test_a_saved_form_computes_what_was_fitted(name):
    torch.manual_seed(0)
    form, x, edges = MIXTURES[name], (torch.randn(30, 6) + 4) * SCALES, torch.randint(25, (2, 40))
    links = torch.zeros(30, 30).index_put_((edges[1], edges[0]), torch.ones(40), accumulate=True)
    mean, scales = F.normalize(links, p=1), FeatureScales.of(x)
    own = F.pad(scales.standard(x), (0, 1), value=1)
    z = (own.new_tensor(form.mixes) @ torch.stack([own, mean @ own, mean @ mean @ own], 1)).flatten(1)
    layers = [torch.randn(form.hidden or 3, z.shape[1]), *[torch.randn(3, form.hidden)] * bool(form.hidden)]
    assert torch.allclose(as_sage(form, layers, scales)(x, edges), classify(z, layers), atol=1e-3)


def test_scales_are_folded_into_surrogates_of_link_models(monkeypatch):
    monkeypatch.setattr(networks, "refit", lambda *args, **options: None)  # both keep the first weights
    torch.manual_seed(0)
    graph = Graph(
        (torch.randn(30, 6) + 4) * SCALES, torch.randint(25, (2, 40)), pairs=torch.randint(30, (2, 9))
    )
    card, every = Spec(task="link", arch="gcn", features=6, classes=2), torch.arange(graph.rows)
    for form in networks.network_forms(card, FeatureScales.of(graph.x)).values():
        form.set_graph(graph)
        assert torch.allclose(
            graph.logits(form.final(None, every)), form.trial(None, every, every), atol=1e-3
        )


class Constant:
    """A form that always gives one class, and keeps the rows that it was shown."""

    def __init__(self, label):
        self.logits = 9 * torch.eye(2)[label]

    def trial(self, answers, learned, judged):
        self.learned, self.judged = learned.tolist(), judged.tolist()
        return self.logits.expand(len(judged), 2)

    def final(self, answers, rows):
        return rows.tolist()


def test_held_out_answers_choose_the_form_and_unanswered_rows_count_for_nothing():
    answers = torch.tensor([[1.0, 0], [0, 0], [1, 0], [1, 0], [0, 1]])
    forms = {"first": Constant(0), "second": Constant(1)}
    assert best_form(forms, answers) == ([0, 2, 3, 4], {"form second": 1})
    assert (forms["first"].learned, forms["first"].judged) == ([0, 2, 3], [4])
