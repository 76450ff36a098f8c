"""Per-key watermarking with wrong labels."""

import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray
from pydantic import Field

from gmlaas_server.defenses.base import Context
from gmlaas_server.defenses.tracing import Finding, Findings, Mark, Probed, Tracer, key_secret
from gmlaas_server.metering.items import Item
from gmlaas_server.metering.kept import NO_CEILING
from gmlaas_shared.query import Floats, Ints, Query

Draws = NDArray[np.float64]  # [items, 4]: whether it is sampled, whether it is marked, and two for its label

MARKED_SHARE = 1 / 4  # of the sampled items; the others are controls


class Dawn(Tracer, frozen=True):
    """DAWN-style marks (Szyller et al. 2021): an HMAC picks a share `rate` of items for a keyed wrong label.

    Differences: the HMAC also covers the API key, so keys that send the same items get different marks; it
    reads raw features, with no mapping that would make near-duplicates agree; two classes swap scores; and
    three unaltered controls are kept per mark, against which a suspect is tested.
    """

    summary = "gives each key a few wrong labels of its own, by which a surrogate is traced to it"
    explanation = (
        "The server sampled a few of each key's items. A secret coin made a quarter of them marks, which got "
        "a wrong label, and left the rest as controls. A model that never saw a key's answers cannot tell "
        "the two apart. The test asks whether the suspect leans to the wrong label more on the marks."
    )
    items_to_ask = 2000  # as only a quarter are marks

    rate: float = Field(default=0.005, gt=0, le=MARKED_SHARE, description="The share of items marked.")

    def mark(self, query: Query, logits: Floats, context: Context) -> list[Mark]:
        draws = replace(context, secret=key_secret(context, "dawn")).draws(query)
        sampled = np.flatnonzero(draws[:, 0] < self.rate / MARKED_SHARE)
        rows = sampled[marked(draws[sampled])]
        top, wrong = logits[rows].argmax(1), wrong_labels(draws[rows], logits[rows])
        logits[rows, top], logits[rows, wrong] = logits[rows, wrong], logits[rows, top]
        notes = draws.astype("<f8")
        return [Mark(int(draws[row, 0] * NO_CEILING), row, notes[row].tobytes()) for row in sampled.tolist()]

    @staticmethod
    def rank(item: Item) -> float:
        return float(draws_of([item])[0, 0])

    @staticmethod
    def test(probed: Mapping[str, Probed], keys: int, victim: Callable[[Sequence[Item]], Floats]) -> Findings:
        by_key = {
            key: _compare(draws_of(items), scores, victim(items)) for key, (items, scores) in probed.items()
        }
        return Findings(by_key, min(1, keys * min(finding.uncorrected_p for finding in by_key.values())))


def draws_of(items: Sequence[Item]) -> Draws:
    return np.stack([np.frombuffer(item.note, "<f8") for item in items])


def marked(draws: Draws) -> NDArray[np.bool_]:
    return draws[:, 1] < MARKED_SHARE


def wrong_labels(draws: Draws, logits: Floats) -> Ints:
    """Uniform over the classes but the top one, and mostly the same whichever that is."""
    classes = logits.shape[1]
    first = (draws[:, 2] * classes).astype(np.int64)
    second = (first + 1 + (draws[:, 3] * (classes - 1)).astype(np.int64)) % classes
    return np.asarray(np.where(first == logits.argmax(1), second, first))


def released_item(record: bytes) -> Item:
    """From a record that version 0.1.0 stored."""
    return Item(record[:32], Query(**safetensors.numpy.load(zlib.decompress(record[32:]))))


def _compare(draws: Draws, suspected: Floats, true: Floats) -> Finding:
    """Whether the suspect leans to the keyed wrong label more on marks than on controls.

    A keyed coin split the items into the two. The ranks below never see it, so for a suspect that never saw
    it either, however bad, the marks hold a random set of ranks.
    """
    from scipy.stats import mannwhitneyu  # slow to import, and a server never needs it

    wrong, is_mark = wrong_labels(draws, true), marked(draws)
    ranks = np.lexsort([draws[:, 0], _leanings(suspected, true, wrong)]).argsort()  # another draw breaks ties
    marks, controls = ranks[is_mark], ranks[~is_mark]
    repeated = suspected[np.arange(len(wrong)), wrong] > np.sort(suspected)[:, -2]
    p = mannwhitneyu(marks, controls, alternative="greater").pvalue if len(marks) and len(controls) else 1
    counts = {
        "marks": len(marks),
        "controls": len(controls),
        "marks_repeated": int(repeated[is_mark].sum()),
        "controls_repeated": int(repeated[~is_mark].sum()),
    }
    words = "repeated {marks_repeated} of {marks} marks, {controls_repeated} of {controls} controls"
    return Finding(float(p), counts, words.format(**counts))


def _leanings(suspected: Floats, true: Floats, wrong: Ints) -> NDArray[np.float64]:
    """The suspect's margin of the wrong label over the true one, less what the victim's margin predicts."""
    one_hot = np.eye(true.shape[1])
    contrast = one_hot[wrong] - one_hot[true.argmax(1)]
    margin, own = ((np.nan_to_num(logits) * contrast).sum(1) for logits in (suspected, true))
    known = np.column_stack([own, contrast, np.ones(len(own))])
    return np.asarray(margin - known @ np.linalg.lstsq(known, margin)[0])
