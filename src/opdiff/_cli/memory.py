"""Huge pages for the comparing process, which spends half its time in page faults without them."""

import os
from pathlib import Path

_SWITCH = "THP_MEM_ALLOC_ENABLE"


def prefer_huge_pages() -> None:
    """torch reads the switch once, at its first allocation. Users' programs must not inherit it."""
    if _SWITCH in os.environ or not Path("/sys/kernel/mm/transparent_hugepage").is_dir():
        return
    os.environ[_SWITCH] = "1"
    try:
        import torch

        torch.empty(1, device="cpu")
    finally:
        del os.environ[_SWITCH]
