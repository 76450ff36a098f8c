from gmlaas_server.defenses.tiebreak.defense import Tiebreak

__all__ = ["Tiebreak"]
