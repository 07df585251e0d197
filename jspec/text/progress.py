"""The bar that a long call shows."""

from typing import Any


def progress_bar(total: int, unit: str, wanted: bool | None) -> Any:
    """By default it shows only for several items, and on a terminal."""
    from tqdm import tqdm

    by_default = None if total > 1 else True  # None: hidden unless on a terminal
    hidden = by_default if wanted is None else not wanted
    return tqdm(total=total, unit=unit, disable=hidden, leave=False)
