"""Where models run."""

import torch

from gmlaas_shared.errors import BadSetting


def pick_device(name: str) -> torch.device:
    """`auto` is the GPU where there is one. A named device that is missing is an error, never a fallback."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        return torch.zeros(1, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise BadSetting(f"cannot use device {name!r}: {str(error).splitlines()[0]}") from None
