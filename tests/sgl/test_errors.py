import inspect

import numpy as np
import pytest

from jspec import sgl

# Valid values by argument name, for one request with a chain of two nodes.
VALID = {
    "predicts": [0, 0],
    "accept_index": [[0, -1]],
    "accept_token_num": [0],
    "candidates": [[0, 1]],
    "retrive_index": [[0, 1]],
    "retrive_next_token": [[1, -1]],
    "retrive_next_sibling": [[-1, -1]],
    "target_predict": [[1, 0]],
    "uniform_samples": np.zeros((1, 2), "f"),
    "uniform_samples_for_final_sampling": np.zeros(1, "f"),
    "target_probs": np.full((1, 2, 2), 0.5, "f"),
    "draft_probs": np.zeros((1, 2, 2), "f"),
    "parent_list": [[-1]],
    "selected_index": [[0]],
    "verified_seq_len": [0],
    "tree_mask": np.ones(4, bool),
    "positions": [0, 0],
    "x": np.ones(9, bool),
    "input_indptr": [0, 9],
    "output_indptr": [0, 2],
    "y": np.zeros(2, np.uint8),
    "req_pool_indices": [0],
    "req_to_token": [[1, 2, 3]],
    "start_offset": [1],
    "end_offset": [2],
    "out_cache_loc": [5],
    "seq_lens": [1],
    "accept_tokens": [1, 2],
    "accept_lens": [1],
    "bonus_tokens": [0],
    "accept_out_cache_loc": [0],
    "input_ids": [1, 2],
    "extend_start_loc": [0],
    "extend_seq_lens": [2],
    "topk_index": [3],
}
SIZES = {"topk": 1, "depth": 1, "draft_token_num": 2, "tree_mask_mode": 1, "batch_size": 1}
SIZES |= {"pool_len": 3, "num_steps": 1, "accept_stride": 2}
OPS = [name for name in sgl.__all__ if name.islower() and name not in ("to_tree", "from_tree")]


def call(op, **changes):
    function = getattr(sgl, op)
    names = inspect.signature(function).parameters
    return function(
        **{name: value for name, value in (VALID | SIZES).items() if name in names} | changes
    )


@pytest.mark.parametrize("op", OPS)
def test_a_wrong_rank_or_type_names_its_argument(op):
    call(op)
    for name in inspect.signature(getattr(sgl, op)).parameters:
        if name in VALID:
            value = np.asarray(VALID[name])
            for bad in (value[None, None], value.astype(int if value.dtype.kind == "f" else "f")):
                with pytest.raises((ValueError, TypeError), match=f"^{name} must"):
                    call(op, **{name: bad})
        if name in SIZES:
            with pytest.raises(ValueError, match=name):
                call(op, **{name: -1})
    with pytest.raises(ValueError, match="backend"):
        call(op, backend="tpu")


@pytest.mark.parametrize(
    ("op", "changes"),
    [
        ("verify_tree_greedy", {"retrive_index": [[0, 2]]}),
        ("verify_tree_greedy", {"retrive_next_token": [[2, -1]]}),
        ("verify_tree_greedy", {"retrive_next_sibling": [[-2, -1]]}),
        ("verify_tree_greedy", {"predicts": [0, 0, 0]}),
        ("tree_speculative_sampling_target_only", {"candidates": [[0, 2]]}),
        ("tree_speculative_sampling_target_only", {"threshold_single": 1.5}),
        ("tree_speculative_sampling_target_only", {"threshold_acc": -0.1}),
        ("build_tree_kernel_efficient", {"tree_mask_mode": 3}),
        ("build_tree_kernel_efficient", {"selected_index": [[1]]}),
        ("build_tree_kernel_efficient", {"tree_mask": np.ones(3, bool), "tree_mask_mode": 0}),
        ("build_tree_kernel_efficient", {"tree_mask": np.ones(2, np.uint32), "tree_mask_mode": 2}),
        ("build_tree_kernel_efficient", {"tree_mask": np.ones(3, bool)}),
        ("build_tree_kernel_efficient", {"tree_mask": np.ones(1, np.uint8), "tree_mask_mode": 2}),
        ("reconstruct_indices_from_tree_mask", {"tree_mask": np.ones(3, bool)}),
        ("segment_packbits", {"input_indptr": [0, 10]}),
        ("segment_packbits", {"input_indptr": [5, 2]}),
        ("segment_packbits", {"output_indptr": [0, 1]}),
        ("assign_req_to_token_pool", {"req_pool_indices": [1]}),
        ("assign_req_to_token_pool", {"end_offset": [0]}),
        ("assign_req_to_token_pool", {"pool_len": 4}),
        ("assign_extend_cache_locs", {"out_cache_loc": [0], "end_offset": [3]}),
        ("assign_draft_cache_locs_contiguous", {"seq_lens": [3]}),
        ("fill_bonus_tokens", {"accept_lens": [0]}),
        ("fill_accept_out_cache_loc", {"accept_index": [[1]]}),
        ("rotate_input_ids", {"extend_seq_lens": [3]}),
        ("rotate_input_ids", {"select_index": [2]}),
    ],
)
def test_a_value_out_of_range_names_its_argument(op, changes):
    with pytest.raises((ValueError, TypeError), match=next(iter(changes))):
        call(op, **changes)


def test_packed_masks_end_at_32_nodes():
    links = {name: [[0] * 33] for name in VALID if name.startswith("retrive")}
    tree = {"selected_index": [[0] * 32], "positions": [0] * 33, "draft_token_num": 33}
    with pytest.raises(ValueError, match="draft_token_num of at most 32"):
        call("build_tree_kernel_efficient", tree_mask_mode=2, **links, **tree)
