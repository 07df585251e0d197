"""A kernel trusts its operands, so its handler must refuse each that doesn't fit, and say which."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jspec.cpu import library, products
from jspec.cpu.matrices import WeightFormat

pytestmark = pytest.mark.skipif(not library.instruction_set(), reason="no kernels")


def floats(*shape):
    return np.zeros(shape, np.float32)


def ints(*shape, value=0):
    return np.full(shape, value, np.int32)


def bfloat16s(*shape):
    return np.zeros(shape, jnp.bfloat16)


def words(*shape):
    return np.zeros(shape, np.uint32)


def steps(gate=None):
    return products.steps_around(floats(), None, gate)


def matrices(prefix="", count=1):
    """In int8, of 32 inputs and at most 32 outputs."""
    parts = {
        "words": words(count, 1, 8, 32),
        "lower_words": words(0, 0, 0, 0),
        "scales": bfloat16s(count, 1, 1, 32),
        "wide_scales": floats(0, 0, 0, 0),
        "zeros": bfloat16s(0, 0, 0, 0),
        "format": ints(value=WeightFormat.INT8),
        "group": ints(value=32),
        "rounds_inputs": ints(),
    }
    return {prefix + name: part for name, part in parts.items()}


INPUTS = {"x": floats(2, 32), "norm": floats(32), "live": ints(value=2)}
ROWS = {"logits": floats(2, 3, 5), "nodes": ints(2, 1)}
SAMPLING = {"temperature": floats(2), "top_k": ints(2), "top_p": floats(2), "min_p": floats(2)}
NOISE = {"keys": words(2, 2), "positions": ints(2, 1)}
NORMALIZERS = {"peaks": floats(2, 1), "log_totals": floats(2, 1)}
CACHE = floats(3, 2, 4, 8)
PAGES = {"cache": CACHE, "table": ints(2, 1)}
WRITTEN = {"the written cache": CACHE}
IN_PLACE = {"aliases": {0: 0}}
SCORES = {"scale": np.float32(1), "cap": np.float32(0)}

# A call of each handler that fits: its operands, its results and its attributes.
CALLS = {
    "multiply": (
        INPUTS | {"residual": floats(2, 8), "bias": floats(2, 8), "index": ints()} | matrices(),
        {"y": floats(2, 8)},
        {"steps": steps()},
    ),
    "mix_experts": (
        INPUTS
        | {"residual": floats(2, 32), "chosen": ints(2, 1), "gates": floats(2, 1)}
        | matrices("up_", 2)
        | matrices("down_", 2),
        {"y": floats(2, 32)},
        {"steps": steps("silu"), "expert_size": np.int64(16)},
    ),
    "add_low_rank": (
        INPUTS
        | {"bias": floats(1, 8), "slots": ints(2), "downs": floats(3, 2, 4, 32)}
        | {"ups": floats(3, 4, 8), "ranks": ints(3, 2), "shares": ints(2, value=1)},
        {"y": floats(2, 8)},
        {"steps": steps()},
    ),
    "split_heads": (
        {"qkv": floats(2, 1, 2, 3, 8), "query_norm": floats(8), "key_norm": floats(8)}
        | {"cos": floats(2, 1, 4), "sin": floats(2, 1, 4), "live": ints(value=2)},
        {"queries": floats(2, 1, 2, 8), "keys": floats(2, 2, 1, 8), "values": floats(2, 2, 1, 8)},
        {"epsilon": np.float32(1), "offset": np.float32(0)},
    ),
    "attend": (
        {"queries": floats(2, 1, 4, 8), "keys": floats(2, 2, 1, 8), "values": floats(2, 2, 1, 8)}
        | {"cached_keys": CACHE, "cached_values": CACHE, "table": ints(2, 1), "lengths": ints(2)}
        | {"first_slots": ints(2, 1), "visible": np.ones((2, 1, 1), bool)},
        {"output": floats(2, 1, 4, 8)},
        SCORES,
    ),
    "attend_packed": (
        {"queries": floats(2, 4, 8), "keys": CACHE, "values": CACHE, "table": ints(2, 1)}
        | {"rows": ints(2), "positions": ints(2), "recent": ints(2, 1)},
        {"output": floats(2, 4, 8)},
        SCORES | {"window": np.int64(0)},
    ),
    "write_slots": (
        PAGES | {"rows": ints(2), "slots": ints(2), "values": floats(2, 2, 8)},
        WRITTEN,
        IN_PLACE,
    ),
    "move_slots": (
        PAGES | {"rows": ints(2), "sources": ints(2), "targets": ints(2)},
        WRITTEN,
        IN_PLACE,
    ),
    "write_path": (
        PAGES
        | {"values": floats(2, 2, 1, 8), "start": ints(2), "nodes": ints(2, 1), "lengths": ints(2)},
        WRITTEN,
        IN_PLACE,
    ),
    "normalize": (ROWS, NORMALIZERS, {}),
    "softmax": (
        ROWS | SAMPLING,
        NORMALIZERS | {"floors": floats(2, 1), "kept_log_totals": floats(2, 1), "only": ints(2, 1)},
        {},
    ),
    "pick": (ROWS | SAMPLING | NOISE, NORMALIZERS | {"tokens": ints(2, 1)}, {}),
    "top_tokens": ({"logits": floats(2, 5)}, {"best": floats(2, 3), "tokens": ints(2, 3)}, {}),
    "gumbel": (NOISE | {"tokens": ints(5)}, {"noise": floats(2, 1, 5)}, {}),
}


def call(handler, **changes):
    assert set(changes) <= {name for part in CALLS[handler] for name in part}
    operands, results, attributes = (
        {name: changes.get(name, value) for name, value in part.items()} for part in CALLS[handler]
    )
    shapes, integer_shapes = (
        [result.shape for result in results.values() if result.dtype == dtype]
        for dtype in (np.float32, np.int32)
    )
    found = library.call(
        f"jspec_{handler}", shapes, *operands.values(), integer_shapes=integer_shapes, **attributes
    )
    return jax.block_until_ready(found)


def refused(handler, cause):
    message = f"jspec's {handler} was given operands that don't fit: {cause}"
    return pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=re.escape(message))


# What must agree with an earlier array in its first axis.
FOLLOWERS = {
    "multiply": "norm residual bias y",
    "mix_experts": "norm residual chosen gates y",
    "add_low_rank": "norm bias slots ups ranks shares y",
    "split_heads": "query_norm key_norm cos sin queries keys values",
    "attend": "keys values cached_values table lengths first_slots visible output",
    "attend_packed": "values rows positions recent output",
    "write_slots": "slots values",
    "move_slots": "sources targets",
    "write_path": "values start nodes lengths",
    "normalize": "nodes peaks log_totals",
    "softmax": "temperature top_k top_p min_p floors kept_log_totals only",
    "pick": "keys positions tokens",
    "top_tokens": "best tokens",
    "gumbel": "positions noise",
}


@pytest.mark.parametrize("handler", CALLS)
def test_an_array_of_another_shape_is_named(handler):
    call(handler)
    operands, results, _ = CALLS[handler]
    for name in FOLLOWERS[handler].split():
        array = (operands | results)[name]
        longer = np.concatenate([array, array[:1]])
        with refused(handler, f"the shape of {name} is {list(longer.shape)}, not ["):
            call(handler, **{name: longer})


ROUNDS = {"rounds_inputs": ints(value=1)}
NO_SCALES = {"scales": bfloat16s(0, 0, 0, 0)}
IN_FLOAT32 = {"format": ints(value=WeightFormat.FLOAT32), "words": words(1, 1, 16, 32)}

MATRIX_FAULTS = {
    "format 6 is not among the 6 there are": {"format": ints(value=6)},
    "the stack is empty": {"words": words(0, 1, 8, 32)},
    "a group has 48 inputs, which is no positive multiple of 32": {"group": ints(value=48)},
    "the shape of words is [1, 1, 4, 32], not [1, 1, 8, 32]": {"words": words(1, 1, 4, 32)},
    "the shape of lower_words is [0, 0, 0, 0], not [1, 1, 16, 32]": IN_FLOAT32,
    "the shape of zeros is [1, 1, 2, 32]": {"zeros": bfloat16s(1, 1, 2, 32)},
    "the shape of scales is [1, 1, 2, 32]": {"scales": bfloat16s(1, 1, 2, 32)},
    "the shape of wide_scales is [0, 0, 0, 0]": NO_SCALES,
    "scales: Wrong buffer dtype": {"scales": floats(1, 1, 1, 32)},
    "rounded inputs need weights that are integers": ROUNDS
    | {"format": ints(value=WeightFormat.FP8)},
    "rounded inputs need groups of 32, not 64": ROUNDS | {"group": ints(value=64)},
    "rounded inputs need scales in bfloat16": ROUNDS
    | NO_SCALES
    | {"wide_scales": floats(1, 1, 1, 32)},
    "rounded inputs need weights with no zero points": ROUNDS | {"zeros": bfloat16s(1, 1, 1, 32)},
}

FAULTS = [
    *[("multiply", fault, f"in the matrix, {cause}") for cause, fault in MATRIX_FAULTS.items()],
    ("multiply", {"x": floats(2)}, "x: Wrong buffer rank"),
    ("multiply", {"bias": floats(1, 9)}, "the shape of bias is [1, 9], not [any, 8]"),
    ("multiply", {"steps": steps() | {"gate": np.int32(3)}}, "gate 3 is not among the 3"),
    ("mix_experts", {"steps": steps()}, "experts need a gate"),
    ("mix_experts", {"up_group": ints()}, "in the up matrices, a group has 0 inputs"),
    ("mix_experts", matrices("down_", 3), "there are 2 up matrices and 3 down matrices"),
    ("add_low_rank", {"downs": floats(3, 2, 4, 31)}, "the shape of downs is [3, 2, 4, 31]"),
    ("add_low_rank", {"downs": floats(3, 0, 4, 32)}, "downs has no module"),
    ("add_low_rank", {"shares": ints(2)}, "a module's share of the outputs is 0"),
    ("add_low_rank", {"shares": ints(2, value=3)}, "8 outputs don't lie in whole groups of 6"),
    ("split_heads", {"qkv": floats(2, 1, 2, 1, 8)}, "qkv needs a key and a value for each head"),
    ("split_heads", {"cos": floats(2, 1, 5)}, "5 angles are too many for heads of 8"),
    ("attend", {"keys": floats(2, 3, 1, 8)}, "4 heads of queries can't be shared evenly among 3"),
    ("attend", {"cached_keys": floats(3, 1, 4, 8)}, "the shape of cached_keys is [3, 1, 4, 8]"),
    ("attend", {"table": ints(2, 1, value=3)}, "page 3 is not among the 3 there are"),
    ("attend", {"visible": np.ones((2, 1, 0), bool)}, "visible has 0 columns for 1 keys"),
    ("attend_packed", {"keys": floats(3, 2, 4, 7)}, "the shape of keys is [3, 2, 4, 7]"),
    ("attend_packed", {"rows": ints(2, value=2)}, "row 2 is not among the 2 there are"),
    ("attend_packed", {"recent": ints(2, 1, value=4)}, "slot 4 is not among the 4 there are"),
    ("attend_packed", {"recent": ints(2, 1, value=-1)}, "slot -1 is not among the 4 there are"),
    ("attend_packed", {"table": ints(2, 1, value=-1)}, "page -1 is not among the 3 there are"),
    ("write_slots", {"aliases": None}, "the result doesn't share the cache's buffer"),
    ("write_slots", {"slots": ints(2, value=4)}, "slot 4 is not among the 4 there are"),
    ("move_slots", {"sources": ints(2, value=5)}, "slot 5 is not among the 4 there are"),
    ("write_path", {"table": ints(2, 1, value=3)}, "page 3 is not among the 3 there are"),
    ("normalize", {"logits": floats(2, 0, 5)}, "logits has no node to choose"),
    ("normalize", {"logits": floats(2, 3, 0)}, "logits has no token"),
    ("top_tokens", {"best": floats(2, 6)}, "6 tokens are asked of rows of 5"),
]


@pytest.mark.parametrize(("handler", "fault", "cause"), FAULTS, ids=[f[2] for f in FAULTS])
def test_each_other_fault_has_its_own_cause(handler, fault, cause):
    with refused(handler, cause):
        call(handler, **fault)


@pytest.mark.usefixtures("retraced")
def test_an_instruction_set_that_the_cpu_lacks_is_refused(monkeypatch):
    count = len(library.instruction_sets())
    monkeypatch.setattr(library, "instruction_set", lambda: "avx1024")
    monkeypatch.setattr(library, "instruction_sets", lambda: [None] * count + ["avx1024"])
    with refused("normalize", f"instruction set {count} is not among the {count} there are"):
        call("normalize")
