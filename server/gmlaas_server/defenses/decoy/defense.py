"""Answering the keys that `guard` would refuse from another model."""

from typing import ClassVar

import numpy as np
import torch
from pydantic import Field

from gmlaas_server.defenses.base import Context, State
from gmlaas_server.defenses.decoy.standin import StandIn
from gmlaas_server.defenses.guard import Guard
from gmlaas_server.defenses.guard.detector import Detector
from gmlaas_server.defenses.guard.fitting import fit_detector
from gmlaas_server.defenses.guard.parts import Array
from gmlaas_server.inference.predictor import Predictor
from gmlaas_shared.graphs.tensors import Graph
from gmlaas_shared.protocol.suspicion import Action
from gmlaas_shared.query import Floats, Query

FORMAT_2_OUTLIERS = 0.003  # the default that such fits stored, which gave honest keys false answers


class Decoy(Guard, frozen=True):
    """`guard`, but a flagged key gets false answers that look true. See docs/guard.md."""

    summary = "flags keys that send made-up inputs, and from then on gives them false answers"

    action: Action = Field(default="decoy", description="For a flagged key.")  # type: ignore[assignment]
    outliers: float = Field(
        default=0, ge=0, le=1, description="Items this rare get false answers even before the flag."
    )

    adjustable: ClassVar = Guard.adjustable | {"outliers"}
    _stand_in: StandIn
    _hosted: Array | None

    def fit(self, victim: Predictor, pool: Graph | None) -> State:
        random = np.random.default_rng(int(torch.randint(2**62, ())))
        return super().fit(victim, pool) | StandIn.fit(victim, random).state("StandIn")

    def attach(self, victim: Predictor, state: State) -> None:
        self._stand_in = StandIn.load(state, "StandIn")
        self._hosted = self._stand_in.hosted(victim.data)
        outliers = self.outliers
        if "depth" not in state:  # a fit of format 2, which holds another detector
            state = fit_detector(victim, self.missing)
            outliers = 0 if outliers == FORMAT_2_OUTLIERS else outliers
        self._detector = Detector(victim.data, state, self.slack, outliers)

    def filter(self, query: Query, logits: Floats, context: Context) -> Floats:
        if self.action != "decoy" or not (context.flagged or context.outliers is not None):
            return logits
        false = self._stand_in.logits(query, self._hosted)
        if context.flagged or context.outliers is None:
            return false
        return np.where(context.outliers[:, None], false, logits)
