"""Runs a program over a grid: through Mosaic GPU, Triton, their interpreters, or `vmap`.

A program is a pure function `(index, *operands) -> results`. It may only index its operands,
which are references inside a kernel and arrays under `vmap`. Its results are scalars or vectors
of `LANES` times a power of two, and the launcher stores them at `index`.
"""

import contextlib
import functools
import io
import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec as P

from jspec._internal import _control, _mesh
from jspec._internal._operands import Pass
from jspec._internal._types import Index, PyTree, Ref
from jspec.pallas.backends import gpu_compiler, has_triton

Program = Callable[..., PyTree]
Axes = Sequence[_mesh.Axis | None]  # the mesh axis over which each leading dimension is split

LANES = 128  # threads in a Mosaic GPU warpgroup
RESIDENT_BLOCKS = 2 * 132  # of threads, on an H100: enough of them hide the memory's latency
_WIDE_VECTOR = 8 * LANES  # the shortest that holds 16 bytes a thread in any float type
MAX_ELEMENTS = 2**31 - 1  # kernels address an operand with 32 bits


@contextlib.contextmanager
def watch_for_races() -> Iterator[list[str]]:
    """On exit, the list holds the data races that the Mosaic GPU and TPU interpreters found.

    They forget them after each kernel but print or log them, so this takes over standard output.
    """
    found: list[str] = []
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        logging.root.addHandler(handler := logging.StreamHandler(printed))
        try:
            yield found
            jax.effects_barrier()
        finally:
            logging.root.removeHandler(handler)
    found += [line for line in printed.getvalue().splitlines() if "RACE" in line]


def vector_size(size: int) -> int:
    """The shortest vector that holds `size` elements and that both compilers accept."""
    return max(LANES, 1 << (size - 1).bit_length())


def launch(program: Program, grid: Sequence[int], *operands: Array, backend: str) -> PyTree:
    """The results of `program` at every index of `grid`, as arrays of shape [*grid, ...].

    The first axis of the grid and of every operand is the batch.
    """
    if backend != "jnp" and max(operand.size for operand in operands) > MAX_ELEMENTS:
        if backend != "auto":
            raise ValueError("kernels take arrays of under 2**31 elements: split the batch")
        backend = "jnp"

    def mapped(*arrays: Array) -> PyTree:
        return _vmap(program, (len(arrays[0]), *grid[1:]), arrays)

    def kernel(*arrays: Array) -> PyTree:
        return _kernel(program, (len(arrays[0]), *grid[1:]), arrays, backend)

    if backend == "jnp" or 0 in grid:
        return mapped(*operands)
    by_row = (_mesh.DATA,)
    sharded = on_each_device(kernel, operands, [by_row] * len(operands), by_row)
    return only_on_cuda(backend, sharded, mapped)(*operands)


def _vmap(program: Program, grid: Sequence[int], operands: Sequence[Array]) -> PyTree:
    def request(*rows: Array) -> PyTree:
        def at(*index: Array) -> PyTree:
            return program((0, *index), *(row[None] for row in rows))

        for axis in reversed(range(len(grid) - 1)):
            at = jax.vmap(at, tuple(0 if i == axis else None for i in range(len(grid) - 1)))
        return at(*(jnp.arange(size, dtype=jnp.int32) for size in grid[1:]))

    return jax.vmap(request)(*operands)


def only_on(platform: str, backend: str, kernel: Program, portable: Program) -> Program:
    """Under "auto", arrays may be committed to the CPU of a machine that has an accelerator."""
    if backend != "auto":
        return kernel
    return functools.partial(lax.platform_dependent, default=portable, **{platform: kernel})


only_on_cuda = functools.partial(only_on, "cuda")


def on_each_device(
    kernel: Program, operands: Sequence[Array], operand_axes: Sequence[Axes], result_axes: Axes
) -> Program:
    """XLA can't partition a kernel, so on a mesh each device is handed its own part.

    `result_axes` names the mesh axes of the first operand's leading dimensions too.
    """
    mesh = _mesh.mesh_of(operands)
    if mesh is None:
        return kernel
    sizes = zip(result_axes, operands[0].shape, strict=False)
    used = {axis: _mesh.split(mesh, axis, size) for axis, size in sizes if axis}

    def spec(axes: Axes) -> P:
        return P(*(used.get(axis) if axis else None for axis in axes))

    in_specs, out_specs = tuple(map(spec, operand_axes)), spec(result_axes)
    return jax.shard_map(kernel, mesh=mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False)


def split_by_key_head(attend: Callable[[Pass], Array], given: Pass) -> Array:
    """`attend(given)`. On a mesh each device takes its own key heads, so nothing crosses."""
    shape, by_head = given.queries.shape, (None, _mesh.HEADS)

    def attend_own(grouped: Array, *rest: Array) -> Array:
        return attend(Pass(lax.collapse(grouped, 1, 3), *rest)).reshape(grouped.shape)

    arrays = given.queries.reshape(shape[0], -1, given.group, shape[2]), *given[1:]
    axes = [by_head] * 3 + [()] * 4
    return on_each_device(attend_own, arrays, axes, by_head)(*arrays).reshape(shape)


def call_kernel(kernel: Program, *operands: PyTree) -> PyTree:
    """Also inside a user's `shard_map`, whose type checks don't reach into Pallas."""
    axes = _control.varying_axes(operands)
    if not axes:
        return kernel(*operands)
    from jspec._internal import _private

    with _private.no_varying_checks():
        # Any op forgets which axes its operand varies over, and this one compiles to nothing.
        plain = jax.tree.map(lambda x: lax.squeeze(lax.expand_dims(x, [0]), [0]), operands)
        results = kernel(*plain)
    return jax.tree.map(lambda result: _control.vary(result, axes), results)


def _kernel(
    program: Program, grid: Sequence[int], operands: Sequence[Array], backend: str
) -> PyTree:
    at_one_index = jax.eval_shape(program, (0,) * len(grid), *operands)
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct((*grid, *x.shape), x.dtype), at_one_index)
    interpret = backend.startswith("interpret")
    on_triton = (backend == "interpret" and has_triton()) or (
        not interpret and gpu_compiler() == "triton"
    )
    loads_widely = not (on_triton or interpret) and jax.__version_info__ >= (0, 11)

    def body(index: tuple[Array, ...], inputs: Sequence[Ref], outputs: PyTree) -> None:
        values = program(index, *(_WideLoads(ref) if loads_widely else ref for ref in inputs))
        for output, value in zip(jax.tree.leaves(outputs), jax.tree.leaves(values), strict=True):
            output[index] = value

    build = triton_kernel if on_triton else mosaic_kernel
    return call_kernel(build(body, grid, shapes, f"jspec_{program.__name__}", interpret), operands)


def unravel(block: Array, grid: Sequence[int]) -> tuple[Array, ...]:
    """Grids are flat, since CUDA's other axes end at 65,535."""
    index = []
    for size in reversed(grid):
        index.append(lax.rem(block, jnp.int32(size)))
        block = lax.div(block, jnp.int32(size))
    return tuple(reversed(index))


def triton_kernel(
    body: Program,
    grid: Sequence[int],
    outputs: PyTree,
    name: str,
    interpret: bool,
    warps: int = 4,
    aliases: Mapping[int, int] | None = None,
) -> Program:
    """Runs `body(index, *operands, outputs)` at each index, on pytrees of references."""
    from jax.experimental import pallas as pl
    from jax.experimental.pallas import triton

    kernel = pl.pallas_call(
        lambda *refs: body(unravel(pl.program_id(0), grid), *refs),
        [outputs],
        grid=(math.prod(grid),),
        name=name,
        interpret=interpret,
        input_output_aliases=aliases or {},
        compiler_params=triton.CompilerParams(num_warps=warps, num_stages=1),
    )
    return lambda *operands: kernel(*operands)[0]


def mosaic_kernel(
    body: Program,
    grid: Sequence[int],
    outputs: PyTree,
    name: str,
    interpret: bool,
    scratch: Sequence[PyTree] = (),
) -> Program:
    """One warpgroup runs `body(index, *operands, outputs, *scratch)` at each index."""
    from jax.experimental.pallas import mosaic_gpu as plgpu

    from jspec._internal import _private

    kernel = plgpu.kernel(
        lambda *refs: body(unravel(lax.axis_index("block"), grid), *refs),
        out_type=[outputs],
        scratch_types=scratch,
        grid=(math.prod(grid),),
        grid_names=("block",),
        kernel_name=name,
        interpret=_private.race_detecting_interpreter() if interpret else None,
        compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Warpgroup),
    )
    return lambda *operands: kernel(*operands)[0]


def tpu_interpreter() -> Any:
    """It reports races, and memory that was never written holds NaN."""
    from jax.experimental.pallas import tpu as pltpu

    warn: Any = {"on_race": "warn"} if hasattr(pltpu.InterpretParams, "on_race") else {}
    return pltpu.InterpretParams(detect_races=True, **warn)


class _WideLoads:
    """A Mosaic GPU reference that gives each thread 16 adjacent bytes, where the default is 8."""

    def __init__(self, ref: Ref) -> None:
        self.ref, self.shape = ref, ref.shape

    def __getitem__(self, index: Index) -> Array:
        from jax.experimental.pallas import mosaic_gpu as plgpu

        value = self.ref[index]
        width = 16 // value.dtype.itemsize
        if value.size < _WIDE_VECTOR:
            return value
        return plgpu.layout_cast(value, plgpu.Layout.WG_STRIDED(value.shape, vec_size=width))
