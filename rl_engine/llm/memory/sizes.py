"""Amounts of memory as people write them."""

import re

from rl_engine.errors import UserError

_UNITS = {"mb": 1e6, "gb": 1e9, "tb": 1e12, "mib": 2**20, "gib": 2**30, "tib": 2**40}


def parse_size(text: str) -> float:
    """Return the bytes of a size such as `24GB`, `22.5 GiB` or `800M`. A GB is 10**9 bytes."""
    found = re.fullmatch(r"\s*(\d{1,15}(?:\.\d*)?|\.\d+)\s*([mgt]i?)b?\s*", text.lower())
    if not found or float(found[1]) == 0:
        raise UserError(f"memory must be a size above 0 with its unit, such as 24GB; got {text!r}")
    return float(found[1]) * _UNITS[found[2] + "b"]


def format_size(size: float) -> str:
    if size >= 0.95e9:
        return f"{size / 1e9:,.1f} GB"
    return f"{size / 1e6:.0f} MB" if size >= 1e7 else f"{size / 1e6:.1f} MB"
