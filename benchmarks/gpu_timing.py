"""Compiles programs side by side, and times them one at a time.

An argument may be only a shape until it is timed, so that waiting programs hold no memory.
"""

import concurrent.futures
import os
import time
from collections.abc import Callable

import jax

from benchmarks import shapes

Program = concurrent.futures.Future


class Timer:
    def __init__(self, repeats: int, deadline: float) -> None:
        """Nothing starts to compile after `deadline`, by `time.monotonic`."""
        self.repeats, self.deadline = repeats, deadline
        self.compilers = concurrent.futures.ThreadPoolExecutor(os.cpu_count())

    def compile(self, function: Callable, *arguments: object, donate: tuple = ()) -> Program:
        """A failure, or the end of the time, is raised only when the program is wanted."""
        try:
            self.require_time()
            lowered = jax.jit(function, donate_argnums=donate).lower(*arguments)
        except Exception as error:
            failed = Program()
            failed.set_exception(error)
            return failed
        return self.compilers.submit(self._compile, lowered)

    def _compile(self, lowered: jax.stages.Lowered) -> jax.stages.Compiled:
        self.require_time()
        return lowered.compile()

    def require_time(self) -> None:
        if time.monotonic() >= self.deadline:
            raise TimeoutError

    def finish_compiling(self) -> None:
        """XLA's autotuner uses the card, so nothing may be timed before this."""
        self.compilers.shutdown()

    def time(self, program: Program, *arguments: object) -> float:
        compiled, arrays = program.result(), shapes.filled(arguments)
        return self.milliseconds(lambda: compiled(*arrays))

    def prepare(self, function: Callable, *arguments: object) -> Callable[[], float]:
        """Starts to compile, and returns what times it."""
        program = self.compile(function, *arguments)
        return lambda: self.time(program, *arguments)

    def milliseconds(self, call: Callable[[], object]) -> float:
        """The mean of calls that are queued back to back, at the best of three tries."""
        jax.block_until_ready(call())
        tries = []
        for _ in range(min(self.repeats, 3)):
            began = time.perf_counter()
            for _ in range(self.repeats):
                result = call()
            jax.block_until_ready(result)
            tries.append(time.perf_counter() - began)
        return 1e3 * min(tries) / self.repeats
