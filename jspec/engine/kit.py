"""The programs of one kind of batch. Each is compiled when it is first asked for."""

import time
from collections.abc import Callable, Hashable
from typing import Any

import jax

from jspec._program import Argument
from jspec.engine import programs
from jspec.engine.compiler import Program, shape_of
from jspec.engine.engine import Engine


class Kit:
    def __init__(self, engine: Engine, arguments: tuple[Argument, ...], kind: Hashable) -> None:
        """`arguments` and `kind` hold all that varies between kits."""
        shapes = tuple(map(shape_of, jax.tree.leaves(arguments)))
        settings = repr(jax.config.values), jax.sharding.get_abstract_mesh()
        key = jax.tree.structure(arguments), shapes, settings, kind
        self._programs, self.compiler = engine.programs.setdefault(key, {}), engine.compiler
        self.first_runs = 0
        for name in [name for name, program in self._programs.items() if program.has_failed]:
            del self._programs[name]  # the cause, such as a lack of memory, may have passed

    def find(self, function: Callable[..., Any], variant: Hashable) -> Program | None:
        """`variant` tells apart the programs that a kit makes of one function."""
        return self._programs.get((function, variant))

    def order(
        self, function: Callable[..., Any], variant: Hashable, *examples: Any, **static: Any
    ) -> Program:
        if (function, variant) not in self._programs:
            donate = programs.DONATED.get(function)
            ordered = self.compiler.order(function, *examples, donate=donate, **static)
            self._programs[function, variant] = ordered
        return self._programs[function, variant]

    def run(
        self, function: Callable[..., Any], variant: Hashable, *arguments: Any, **static: Any
    ) -> Any:
        program = self.order(function, variant, *arguments, **static)
        if not program.ready:
            self.compiler.first_ready([program])
        self.first_runs += not program.has_run
        return program(*arguments)

    def wait_for_one(self) -> None:
        """Of the programs that aren't ready."""
        self.compiler.first_ready(one for one in self._programs.values() if not one.ready)

    def wait_for_all(self) -> None:
        self.compiler.all_ready(self._programs.values())

    @property
    def is_compiling(self) -> bool:
        return not all(program.ready for program in self._programs.values())

    def seconds_to_compile(self, function: Callable[..., Any]) -> float:
        """What the latest variant of `function` took, or 0."""
        times = [one.seconds for (own, _), one in self._programs.items() if own is function]
        return times[-1] if times else 0.0

    def clock(self) -> float:
        """One that stands still while the compiler holds things up."""
        return time.perf_counter() - self.compiler.waited
