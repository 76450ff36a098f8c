from gmlaas_server.defenses.guard.defense import Guard

__all__ = ["Guard"]
