"""SGLang's speculative ops as pure functions, with its names and its order of arguments.

A buffer that SGLang writes is passed in all the same, and comes back updated. Entries that an op
doesn't write keep their values. Sizes and modes are static. B is requests, N the nodes of a tree,
S the width of `accept_index` and V the vocabulary.
"""

from jspec.sgl.building import (
    BuiltTree,
    TreeIndices,
    TreeMaskMode,
    build_tree_kernel_efficient,
    build_tree_kernel_efficient_cpu,
    reconstruct_indices_from_tree_mask,
)
from jspec.sgl.convert import Links, from_tree, to_tree
from jspec.sgl.packing import segment_packbits
from jspec.sgl.pool import (
    assign_draft_cache_locs_contiguous,
    assign_extend_cache_locs,
    assign_req_to_token_pool,
    build_draft_decode_metadata,
)
from jspec.sgl.tokens import fill_accept_out_cache_loc, fill_bonus_tokens, rotate_input_ids
from jspec.sgl.verifying import (
    Accepted,
    tree_speculative_sampling_target_only,
    verify_tree_greedy,
    verify_tree_greedy_cpu,
)

# SGLang's names for the bookkeeping ops. Here they run on any device.
assign_draft_cache_locs_contiguous_cpu = assign_draft_cache_locs_contiguous
assign_extend_cache_locs_cpu = assign_extend_cache_locs
assign_req_to_token_pool_cpu = assign_req_to_token_pool
build_draft_decode_metadata_cpu = build_draft_decode_metadata
fill_accept_out_cache_loc_cpu = fill_accept_out_cache_loc
fill_bonus_tokens_cpu = fill_bonus_tokens
rotate_input_ids_cpu = rotate_input_ids

__all__ = [
    "Accepted",
    "BuiltTree",
    "Links",
    "TreeIndices",
    "TreeMaskMode",
    "assign_draft_cache_locs_contiguous",
    "assign_draft_cache_locs_contiguous_cpu",
    "assign_extend_cache_locs",
    "assign_extend_cache_locs_cpu",
    "assign_req_to_token_pool",
    "assign_req_to_token_pool_cpu",
    "build_draft_decode_metadata",
    "build_draft_decode_metadata_cpu",
    "build_tree_kernel_efficient",
    "build_tree_kernel_efficient_cpu",
    "fill_accept_out_cache_loc",
    "fill_accept_out_cache_loc_cpu",
    "fill_bonus_tokens",
    "fill_bonus_tokens_cpu",
    "from_tree",
    "reconstruct_indices_from_tree_mask",
    "rotate_input_ids",
    "rotate_input_ids_cpu",
    "segment_packbits",
    "to_tree",
    "tree_speculative_sampling_target_only",
    "verify_tree_greedy",
    "verify_tree_greedy_cpu",
]
