"""JAX's settings are thread-local. This carries a caller's over to the engine's thread."""

import contextlib
import dataclasses
from collections.abc import Iterator

import jax
import numpy as np
from jax.sharding import Mesh

from jspec._internal import _private

# `jax.default_device`, `jax.default_matmul_precision` and the like.
_SWITCHES = [one for one in vars(jax).values() if isinstance(one, type(jax.default_device))]
_NO_MESH = Mesh(np.empty((), object), ())


@dataclasses.dataclass(frozen=True)
class JaxSettings:
    values: tuple[object, ...]
    mesh: Mesh  # of `jax.set_mesh`
    legacy_mesh: Mesh  # of `with mesh`
    all_flags: str = dataclasses.field(repr=False)  # the process's too, which programs depend on

    @classmethod
    def current(cls) -> "JaxSettings":
        values = tuple(switch.value for switch in _SWITCHES)
        return cls(values, jax.sharding.get_mesh(), _private.legacy_mesh(), repr(jax.config.values))

    def on(self, device: jax.Device) -> "JaxSettings":
        """With that default device, and no mesh."""
        pairs = zip(_SWITCHES, self.values, strict=True)
        values = tuple(device if one is jax.default_device else value for one, value in pairs)
        return dataclasses.replace(self, values=values, mesh=_NO_MESH, legacy_mesh=_NO_MESH)

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for switch, value in zip(_SWITCHES, self.values, strict=True):
                if switch.value != value:
                    stack.enter_context(switch(value))
            if not self.mesh.empty:
                stack.enter_context(jax.set_mesh(self.mesh))
            if not self.legacy_mesh.empty:
                stack.enter_context(self.legacy_mesh)
            yield
