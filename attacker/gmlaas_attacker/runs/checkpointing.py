"""Saving the last surrogate that fits within each mark of a run's budget."""

import copy
from bisect import bisect_left
from collections.abc import Mapping
from pathlib import Path

from torch import Tensor

from gmlaas_attacker.runs.folder import Run, checkpoint_path, checkpoints, discard_checkpoint
from gmlaas_attacker.runs.journal import Journal
from gmlaas_shared.backbones import Network
from gmlaas_shared.errors import BadSetting
from gmlaas_shared.models.folder import save_model

Notes = Mapping[str, float]


class Checkpoints:
    def __init__(self, folder: Path, run: Run, journal: Journal) -> None:
        self._folder, self._run, self._journal = folder, run, journal
        # Round numbers for log plots, and twentieths of the budget for linear ones.
        rounds = (digit * 10**power for power in range(1, 9) for digit in (1, 2, 3, 5))
        self._marks = sorted({*rounds, *(run.allowed * part // 20 for part in range(1, 21))})
        self._spent = 0
        # The last step, with a copy of the weights that the attack may since have trained further.
        self._unsaved: tuple[Network, dict[str, Tensor], Notes] | None = None
        # A run that was shut out ended on a part of a round. That stays until the resumed run has as much.
        was_shut_out = run.status in ("flagged", "throttled")
        self._provisional = max(checkpoints(folder), default=None) if was_shut_out else None

    def follow(self, spent: int, model: Network, notes: Notes) -> None:
        """Take note of a step. The caller saves the last one."""
        before, self._spent = self._spent, spent
        # A step that was longer than the one before may have passed a mark unforeseen.
        if self._unsaved and self._passes_a_mark(before, spent):
            earlier, weights, earlier_notes = self._unsaved
            (earlier := copy.deepcopy(earlier)).load_state_dict(weights)
            self.save(before, earlier, earlier_notes)
        # Would another step of this size pass a mark?
        if spent < self._run.allowed and self._passes_a_mark(spent, 2 * spent - before):
            self.save(spent, model, notes)
            self._unsaved = None
        else:
            self._unsaved = model, {name: w.clone() for name, w in model.state_dict().items()}, notes

    def replace(self, queries: int, model: Network, notes: Notes) -> None:
        """Save, in place of any checkpoint with as many queries."""
        discard_checkpoint(self._folder, self._run, queries)
        self.save(queries, model, notes)

    def save(self, queries: int, model: Network, notes: Notes) -> None:
        if not all(weight.isfinite().all() for weight in model.parameters()):
            raise BadSetting(
                f"the surrogate diverged within {queries} queries; is its learning rate too high?"
            )
        if self._provisional is not None and queries >= self._provisional:
            self._run.status = "unfinished"
            discard_checkpoint(self._folder, self._run, self._provisional)
            self._provisional = None
        if not (path := checkpoint_path(self._folder, queries)).exists():  # a resumed run passes here again
            self._journal.sync()  # a journal that lags behind a checkpoint counts as corrupt
            save_model(path, model, {"method": self._run.plan.method, "queries": queries, "measures": notes})
            self._run.save(self._folder, path)

    def _passes_a_mark(self, start: int, end: int) -> bool:
        return bisect_left(self._marks, start) != bisect_left(self._marks, end)
