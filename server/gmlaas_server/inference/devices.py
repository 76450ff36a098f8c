"""Choosing a device that works."""

import logging
import os
from functools import cache

import torch

from gmlaas_shared.errors import BadSetting

CPU = torch.device("cpu")


def pick_device(name: str) -> torch.device:
    """`auto` is the GPU where torch can use one. A named device that fails is an error, never a fallback."""
    if name == "auto":
        return _best_device()
    try:
        probe = torch.ones(1, device=name)
        probe.add(1).item()  # a GPU that this build of torch has no code for can still hold a tensor
    except (RuntimeError, AssertionError, ImportError) as error:
        raise BadSetting(f"cannot use device {name!r}: {first_line(error)}") from None
    return probe.device


def make_repeatable(device: torch.device) -> None:
    """For this whole process. By default CUDA adds in any order, so a retry could get another answer."""
    if device.type == "cuda":
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.set_deterministic_debug_mode("warn")  # of an operation that has no such version
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0]


@cache  # so that the notice is given once
def _best_device() -> torch.device:
    if not torch.cuda.is_available():
        return CPU
    try:
        return pick_device("cuda")
    except BadSetting as error:
        logging.getLogger(__name__).warning("note: using the CPU, as torch %s", error)
        return CPU
