"""What `jspec bench` prints after its speeds: a step's parts, and the drafters' calibration."""

import collections
from collections.abc import Iterable, Mapping, Sequence

from jspec.engine.step_timer import StepTimer
from jspec.text.trees import DraftTree

_PARTS = ("drafting", "target", "verifying", "upkeep", "host")
_DEEPEST = 4  # drafts from this depth on share a row


def step_times(split: Mapping[str, StepTimer], as_run: Mapping[str, Sequence[StepTimer]]) -> str:
    """Both are by drafter. The `split` timers waited for each program."""
    lines = [f"{'ms a step':<20}" + "".join(f"{name:>11}" for name in (*_PARTS, "sum", "as run"))]
    for name, timer in split.items():
        parts = timer.parts | {"host": timer.seconds - sum(timer.parts.values())}
        columns = *(parts[part] for part in _PARTS), timer.seconds
        cells = [_milliseconds(seconds, timer.steps) for seconds in columns]
        runs = as_run[name]
        usual = _milliseconds(sum(one.seconds for one in runs), sum(one.steps for one in runs))
        lines.append(f"{name:<20}" + "".join(f"{cell:>11}" for cell in (*cells, usual)))
    return "\n".join(lines) + (
        "\n\nThe parts are from one more run, which waits for each program. As run, the host "
        "overlaps the device.\nUpkeep lays out a pass and keeps its accepted path. Plain steps "
        "count too, and prefill doesn't."
    )


def _milliseconds(seconds: float, steps: int) -> str:
    return f"{1000 * seconds / steps:.2f}" if steps else "-"


def calibration(trees: Iterable[DraftTree]) -> str:
    """A draft that was right counts as accepted, even if the answer ended before it."""
    groups = collections.defaultdict(list)
    for draft in (draft for tree in trees for draft in tree.drafts):
        groups[draft.source, min(draft.depth, _DEEPEST)].append(draft)
    if not groups:
        return "The default scored no drafts, so nothing can be said of their calibration."
    lines = [f"{'calibration':<20}{'depth':>6}{'drafts':>8}{'promised':>10}{'accepted':>10}"]
    for (source, depth), drafts in sorted(groups.items()):
        promised = sum(draft.probability for draft in drafts) / len(drafts)
        accepted = sum(draft.outcome != "rejected" for draft in drafts) / len(drafts)
        lines.append(
            f"{source:<20}{f'{depth}+' if depth == _DEEPEST else depth:>6}{len(drafts):>8}"
            f"{promised:>10.0%}{accepted:>10.0%}"
        )
    return "\n".join(lines) + (
        "\n\nFrom the default's first run: the mean probability that a draft was given, and the "
        "share accepted.\nA guess that several drafters made counts for the first."
    )
