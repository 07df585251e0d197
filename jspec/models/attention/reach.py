"""Where the keys of a pass's tokens lie."""

import jax.numpy as jnp
from jax import Array

from jspec._internal._pytree import Pytree


class Reach(Pytree):
    """What each of a pass's T tokens attends to.

    A token sees its last W positions through `recent`, since a tree's nodes lie in spare slots
    after the text. An older position lies in the slot of the same number.

    Attributes:
        table: [R, width] each row's pages. Slot s of row r is `pool[table[r, s // P], :, s % P]`.
            Page 0 is a dummy.
        rows: [T] each token's row. A row's tokens form one run, and rows come in any order.
        positions: [T] each token's position in its text, or -1 for padding, which may lie
            anywhere and name any row.
        recent: [T, W] `recent[t, i]` is the slot that holds position `positions[t] - i`. It is
            meaningless where there is no such position.
    """

    table: Array
    rows: Array
    positions: Array
    recent: Array

    @property
    def own_slots(self) -> Array:
        """[T], with -1 for padding."""
        return jnp.where(self.positions >= 0, self.recent[:, 0], -1)
