"""An `LLM` in a process of its own, so that it shares no compiled program with its rival."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

HERE = Path(__file__).parents[1]


class Worker:
    """Starts with nothing compiled. `checkout` may hold another version of jspec."""

    def __init__(self, model: str, checkout: str | Path = HERE, **settings) -> None:
        self._folder = tempfile.TemporaryDirectory()
        self._process = subprocess.Popen(
            [sys.executable, __file__, str(Path(checkout).resolve())],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=with_programs_in(self._folder.name),
        )
        self._ask(model=model, **settings)

    def generate(self, prompts: list, budgets, **call) -> dict:
        """The whole call's `seconds`, compiling included, and each sample's `ids` and `stats`.

        `answered_after` leaves out any compiling that goes on after the answer.
        """
        return self._ask(prompt=prompts, max_new_tokens=budgets, **call)

    def _ask(self, **request) -> dict:
        print(json.dumps(request), file=self._process.stdin, flush=True)
        return json.loads(self._process.stdout.readline())

    def __enter__(self) -> "Worker":
        return self

    def __exit__(self, *_) -> None:
        self._process.communicate()
        self._folder.cleanup()


def with_programs_in(folder: str) -> dict[str, str]:
    """The environment for a process whose compiled programs go to `folder`."""
    from huggingface_hub import constants

    return os.environ | {"XDG_CACHE_HOME": folder, "HF_HOME": constants.HF_HOME}


def in_turns(workers: list[Worker], turn: int, *job, **call) -> list[dict]:
    """Gives each worker the same job. Which goes first depends on `turn`."""
    order = workers[turn % len(workers) :] + workers[: turn % len(workers)]
    answers = {worker: worker.generate(*job, **call) for worker in order}
    return [answers[worker] for worker in workers]


def serve(checkout: str) -> None:
    sys.path[0] = checkout
    import jspec

    assert Path(jspec.__file__).is_relative_to(checkout)
    requests = map(json.loads, sys.stdin)
    llm = jspec.LLM(**next(requests))
    print("{}", flush=True)
    for request in requests:
        began = time.perf_counter()
        results = llm.generate(progress=False, **request)
        answered_after = time.perf_counter() - began
        # Compiling that is still going on would slow the rival, so it is finished and counted.
        while llm.stats().compiling:
            time.sleep(0.01)
        seconds = time.perf_counter() - began
        samples = [one for group in results for one in group] if request.get("n") else results
        ids, stats = [one.token_ids for one in samples], [vars(one.stats) for one in samples]
        times = {"seconds": seconds, "answered_after": answered_after}
        print(json.dumps(times | {"ids": ids, "stats": stats}), flush=True)


if __name__ == "__main__":
    serve(sys.argv[1])
