"""One EAGLE-style round over a paged pool of cache slots, with SGLang's ops, in one program."""

import jax
import jax.numpy as jnp

from jspec import sgl

BATCH, POOL_LEN, TOPK, DEPTH, NODES = 2, 16, 2, 2, 4
requests, lengths = jnp.array([2, 0]), jnp.array([3, 5])


def blank(*shape):
    return jnp.full(shape, -1)


@jax.jit
def one_round(pool, free_slots, last_tokens):
    # Reserve a slot for each node.
    pool = sgl.assign_req_to_token_pool(
        requests, pool, lengths, lengths + NODES, free_slots, POOL_LEN
    )
    draft_slots = sgl.build_draft_decode_metadata(pool, requests, lengths, TOPK, DEPTH, POOL_LEN)

    # A draft head would attend to `draft_slots` and choose these: two children of the root, and
    # one child of the second.
    parent_list = jnp.tile(jnp.array([-1, 0, 1]), (BATCH, 1))
    selected = jnp.tile(jnp.array([0, 1, 4]), (BATCH, 1))
    candidates = last_tokens[:, None] + jnp.array([[0, 7, 1, 2], [0, 1, 7, 2]])
    links = blank(BATCH, NODES), blank(BATCH, NODES), blank(BATCH, NODES)
    outputs = jnp.zeros(BATCH * NODES**2, bool), blank(BATCH * NODES), *links
    mode = sgl.TreeMaskMode.QLEN_ONLY
    tree = sgl.build_tree_kernel_efficient(
        parent_list, selected, lengths, *outputs, TOPK, DEPTH, NODES, mode
    )

    # The target would score the tree with `tree.tree_mask` and `tree.positions`. This one counts.
    buffers = (blank(BATCH * NODES), blank(BATCH, DEPTH + 1), blank(BATCH))
    predicts, accept_index, drafts = sgl.verify_tree_greedy(
        *buffers, candidates, *tree[2:], candidates + 1
    )
    emitted = drafts + 1

    # Compact: the accepted nodes' slots take the rows' next positions.
    slots = sgl.assign_extend_cache_locs(
        requests, pool, lengths, lengths + NODES, blank(BATCH * NODES), POOL_LEN
    )
    kept = sgl.fill_accept_out_cache_loc(accept_index, slots, blank(accept_index.size))
    pool = sgl.assign_req_to_token_pool(requests, pool, lengths, lengths + emitted, kept, POOL_LEN)

    # The draft head next reads the accepted tokens, shifted by one, ending with the bonus token.
    bonus = sgl.fill_bonus_tokens(predicts[accept_index], emitted, blank(BATCH), DEPTH + 1)
    accepted = sgl.fill_accept_out_cache_loc(
        accept_index, candidates.ravel(), blank(accept_index.size)
    )
    next_ids = sgl.rotate_input_ids(accepted, emitted.cumsum() - emitted, emitted, bonus)
    return pool, emitted, next_ids, draft_slots


free_slots = 100 + jnp.arange(BATCH * NODES)
pool, emitted, next_ids, _ = one_round(
    jnp.zeros((3, POOL_LEN), int), free_slots, jnp.array([10, 20])
)
print("tokens emitted:", emitted, "\nthe draft's next input:", next_ids)
assert next_ids.tolist() == [11, 12, 13, 21, 22, -1]
assert pool[2, 3:6].tolist() == [100, 102, 103] and pool[0, 5:7].tolist() == [104, 105]
