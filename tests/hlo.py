"""Reads a compiled program's text."""

import dataclasses
import math
import re

_LAUNCHES = ("fusion", "custom-call", "copy", "sort")
_COLLECTIVES = ("all-reduce", "all-gather", "all-to-all", "reduce-scatter", "collective-")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%(\S+) = (.*?) ([a-z][a-z-]*)\(")


@dataclasses.dataclass
class Instruction:
    name: str
    result: str
    opcode: str
    line: str

    def attribute(self, pattern):
        found = re.search(pattern, self.line)
        return found and found[1]

    @property
    def scope(self):
        return self.attribute(r'op_name="([^"]*)"') or ""

    @property
    def shapes(self):
        """Of its results, but for scalars."""
        found = re.findall(r"\w\[([\d,]+)\]", self.result)
        return [tuple(map(int, shape.split(","))) for shape in found]

    @property
    def largest_result(self):
        return max(map(math.prod, self.shapes), default=1)


class Program:
    def __init__(self, compiled):
        self.computations, self.entry = {}, None
        for line in compiled.as_text().splitlines():
            if header := re.match(r"(ENTRY )?%(\S+) \(.*\{$", line):
                body = self.computations[header[2]] = []
                self.entry = header[2] if header[1] else self.entry
            elif parts := _INSTRUCTION.match(line):
                body.append(Instruction(*parts.groups(), line))

    def launches(self, *conditions, computation=None):
        """What one run launches, if just the conditionals named in `conditions` hold.

        Raises at a loop of unknown length.
        """
        launched = []
        for one in self.computations[computation or self.entry]:
            inner, times = None, 1
            if one.opcode in _LAUNCHES:
                launched.append(one)
            elif one.opcode == "while":
                inner = one.attribute(r"body=%([\w.-]+)")
                times = one.attribute(r'"known_trip_count":\{"n":"(\d+)"')
                assert times, f"a loop of unknown length in {one.scope}"
            elif one.opcode == "conditional":
                holds = one.scope.split("/")[-2] in conditions
                inner = one.attribute(rf"{str(holds).lower()}_computation=%([\w.-]+)")
                assert inner, one.line
            elif one.opcode in ("call", "async-start"):
                inner = one.attribute(r"(?:to_apply|calls)=%([\w.-]+)")
            if inner:
                launched += self.launches(*conditions, computation=inner) * int(times)
        return launched

    def collectives(self):
        """All that moves data between devices."""
        instructions = (one for body in self.computations.values() for one in body)
        return [one for one in instructions if one.opcode.startswith(_COLLECTIVES)]

    def gathers_from(self, shape):
        """What gathers from an array with as many elements as `shape`, however it is reshaped."""
        instructions = {one.name: one for body in self.computations.values() for one in body}
        return [
            one.line[:200]
            for one in instructions.values()
            if one.opcode == "gather"
            if instructions[one.attribute(r" gather\(.*?%([\w.-]+)")].largest_result
            == math.prod(shape)
        ]

    def copies_of(self, size):
        """What makes a new array of `size` elements, as opposed to updating one in place."""

        def is_in_place(one):
            if one.opcode == "fusion":
                inside = self.computations[one.attribute(r"calls=%([\w.-]+)")]
                return any(map(is_in_place, inside))
            return one.opcode in ("scatter", "dynamic-update-slice")

        instructions = [one for body in self.computations.values() for one in body]
        fused = {
            one.attribute(r"calls=%([\w.-]+)") for one in instructions if one.opcode == "fusion"
        }
        return [
            one.line[:200]
            for name, body in self.computations.items()
            for one in body
            if name not in fused and one.opcode in (*_LAUNCHES, "copy-start", "transpose")
            if one.largest_result == size and not is_in_place(one)
        ]
