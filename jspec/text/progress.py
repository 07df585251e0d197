"""The bar that a long call shows."""

from tqdm import tqdm


def progress_bar(total: int, unit: str, wanted: bool | None) -> tqdm:
    """By default it shows only for several items, and on a terminal."""
    by_default = None if total > 1 else True  # None: hidden unless on a terminal
    hidden = by_default if wanted is None else not wanted
    return tqdm(total=total, unit=unit, disable=hidden, leave=False)
