"""What a pass tells its routed layers. Unlike those, it needs no Flax."""

from jax import Array

from jspec._internal._pytree import Pytree, static


class RoutingInputs(Pytree):
    """What a pass tells its routed layers.

    Attributes:
        real: [B, T] the tokens that aren't padding. Only they go to experts. None is all.
        forced: [B, T, K] experts to use, but where they are negative. The router still weighs them.
        backend: as the user chose it, or `CPU_KERNELS`. Only jnp has gradients.
    """

    real: Array | None = None
    forced: Array | None = None
    backend: str = static(default="jnp")
