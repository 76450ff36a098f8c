"""A key as the operator sees it. Its holder sees only the `Usage`."""

from gmlaas_shared.card import Usage
from gmlaas_shared.protocol.suspicion import Suspicion


class KeyReport(Usage, frozen=True):
    altered: int = 0  # of its queries, those whose answer a defense altered
    suspicions: list[Suspicion]  # one for each model and defense that has judged the key, the highest first

    @property
    def flagged(self) -> bool:
        return any(suspicion.flagged for suspicion in self.suspicions)
