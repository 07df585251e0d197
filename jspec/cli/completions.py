"""Runs the records of a prompt file, each with its own settings and its seed."""

import collections
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from jspec.cli.files.record_settings import PromptRecord, fault_in, merged, stop_list
from jspec.cli.shared import check_settings
from jspec.llm import LLM
from jspec.text.prompts import Prompt
from jspec.text.results import Completion, Stats


def completions(
    llm: LLM,
    inputs: Sequence[Prompt],
    records: Sequence[PromptRecord],
    flags: Mapping[str, Any],
    seeds: Mapping[int, int],
    n: int,
) -> Iterator[tuple[int, list[Completion]]]:
    """The index and samples of each prompt in `seeds`, as it finishes or fails."""
    faults = _faults({index: records[index] for index in seeds}, flags, llm.info.vocab_size)
    for index, fault in faults.items():
        yield index, [Completion("", [], [], "error", Stats(), error=fault)] * n

    own = {index: records[index].settings for index in seeds if index not in faults}
    settings = _for_each_prompt(flags, [own.get(index, {}) for index in range(len(records))])
    # A call's one seed is folded with each index, and a prompt's own seed isn't.
    own_seeds = settings.pop("seed", None)
    groups: dict[int | None, set[int]] = collections.defaultdict(set)
    for index in own:
        groups[None if "seed" in own[index] else seeds[index]].add(index)
    for seed, group in groups.items():
        yield from llm.as_completed(
            inputs,
            skip=set(range(len(inputs))) - group,  # not removed, since noise follows the index
            seed=[one or 0 for one in own_seeds] if seed is None else seed,
            n=n,
            on_error="return",
            **settings,
        )


def _faults(
    records: Mapping[int, PromptRecord], flags: Mapping[str, Any], vocab_size: int
) -> dict[int, str]:
    """Settings that are sound alone may not suit each other, the flags or the model."""
    check_settings(flags, vocab_size)  # a fault of the flags alone stops the whole job
    known: dict[str, str | None] = {}
    faults = {}
    for index, record in records.items():
        own = {name: value for name, value in record.settings.items() if name != "seed"}
        if (key := repr(own)) not in known:
            known[key] = fault_in(merged(flags, own), vocab_size)
        if fault := next(iter(record.faults.values()), known[key]):
            faults[index] = f"{record.where}: {fault}"
    return faults


def _for_each_prompt(flags: Mapping[str, Any], own: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """The flags, with a list in place of each that some prompt has its own value for."""
    each, varying = [merged(flags, one) for one in own], {name for one in own for name in one}
    settings = {**flags, **{name: [one.get(name) for one in each] for name in varying}}
    if varying and not flags.get("generation_config"):
        settings.setdefault("temperature", 0)  # so that one record's filter doesn't stop the job
    if "stop" in varying:
        settings["stop"] = list(map(stop_list, settings["stop"]))
    return settings
