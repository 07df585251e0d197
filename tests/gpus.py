"""Lowering and compiling for accelerators that aren't there."""

import contextlib
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractDevice, AbstractMesh, Mesh, NamedSharding, PartitionSpec

from jspec.logits import Logits
from tests import traces

NAMES = {"H100": "NVIDIA H100 80GB HBM3", "A100": "NVIDIA A100-SXM4-80GB", "B200": "NVIDIA B200"}
CALLS = {"H100": "mosaic_gpu", "A100": "triton", "B200": "mosaic_gpu"}
TPU = "TPU v5e"

_DIFFERENCES = {
    "H100": ("major: 9 feature_extension: ACCELERATED_FEATURES", 232448, 233472),
    "A100": ("major: 8", 166912, 167936),
    "B200": ("major: 10 feature_extension: ACCELERATED_FEATURES", 232448, 233472),
}
_TARGET = """platform_name: "CUDA" device_description_str: "{}" gpu_device_info {{
  cuda_compute_capability {{ {} }}
  shared_memory_per_block_optin: {} shared_memory_per_core: {} shared_memory_per_block: 49152
  threads_per_block_limit: 1024 threads_per_warp: 32 threads_per_core_limit: 2048
  registers_per_core_limit: 65536 registers_per_block_limit: 65536
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  memory_bandwidth: 3352320000000 l2_cache_size: 52428800 device_memory_size: 84942979072
}}"""


@contextlib.contextmanager
def pretend(name):
    """`name` is one of `NAMES`, or a kind of TPU."""
    device = AbstractDevice(NAMES.get(name, name), None if name in NAMES else 1, _platform(name))
    with jax.sharding.use_abstract_mesh(AbstractMesh((1,), ("x",), abstract_device=device)):
        yield


@contextlib.contextmanager
def filter_sweeps(kept):
    """Top-k and top-p are the same sweeps in every program, and a third of its compiling."""

    def no_sweeps(logits, nodes, *_):
        return jnp.zeros(nodes.shape)

    if kept:
        yield
        return
    with mock.patch.object(Logits, "_highest_floor", no_sweeps), traces.apart("no sweeps"):
        yield


def _platform(name):
    return "cuda" if name in NAMES else "tpu"


def lowered(device, function, *arguments):
    """The text of `function` lowered for `device`."""
    with pretend(device):
        traced = jax.jit(function).trace(*arguments)
        return traced.lower(lowering_platforms=(_platform(device),)).as_text()


def devices(name, count=1):
    from jax.experimental import topologies

    jax.devices()
    if name == TPU:  # conftest.py has the settings that keep libtpu off the network
        return topologies.get_topology_desc("v5e:2x2", "tpu").devices[:count]
    config = _TARGET.format(NAMES[name], *_DIFFERENCES[name])
    layout = f"1x1x{count}"
    return topologies.get_topology_desc(
        platform="cuda", target_config=config, topology=layout
    ).devices


def _architecture(name):
    """With no device to ask, Mosaic GPU assumes Hopper."""
    if name != "B200":
        return contextlib.nullcontext()
    return mock.patch("jax.experimental.mosaic.gpu.utils._infer_arch", lambda: (10, 0))


def compiled(device, function, *arguments, donate=(), options=None):
    """`function` as machine code for `device`. Needs JAX's CUDA plugin, or libtpu."""
    mesh = Mesh(np.array(devices(device)), ("x",))
    sharding = NamedSharding(mesh, PartitionSpec())
    shapes = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding),
        jax.eval_shape(lambda given: given, arguments),
    )
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh), _architecture(device):
        return jax.jit(function, donate_argnums=donate).lower(*shapes).compile(options)
