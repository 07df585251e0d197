"""GPTQ: codes packed along the inputs, which may be in any order, and zeros along the outputs."""

import re

import numpy as np

from jspec.models.checkpoints.codes import Codes
from jspec.models.checkpoints.errors import CheckpointError
from jspec.models.checkpoints.formats import base
from jspec.models.checkpoints.formats.base import QuantizationOptions, StoredParts
from jspec.quantized import BITS, Kind

# Options that say how the codes were found, which matrices have them, and how others run them.
CALIBRATION = """
    act_group_aware amp autoround_version backend batch_size block_name_to_quantize
    cache_block_outputs damp_auto_increment damp_percent data_type dataset desc_act disable_exllama
    do_fuse enable_alg_ext enable_minmax_tuning enable_quanted_input exllama_config fuse_max_seq_len
    gradient_accumulate_steps iters lm_head low_gpu_mem_usage lr max_input_length meta method
    minmax_lr model_file_base_name model_name_or_path model_seqlen module_name_preceding_first_block
    modules_in_block_to_quantize modules_to_fuse modules_to_not_convert mse nsamples pack_impl
    pad_token_id provider scale_dtype seqlen static_groups to_quant_block_names tokenizer
    true_sequential use_cuda_fp16 use_exllama
""".split()  # noqa: SIM905
_LAST_TO_BORROW = 7, 7, 0  # of GPTQModel's releases


class Gptq:
    scale_parts: tuple[str, ...] = ("scales",)
    other_parts: tuple[str, ...] = ("qweight", "qzeros", "g_idx")

    def __init__(self, options: QuantizationOptions) -> None:
        versions = [
            options.one_of(one, "gptq", "gptq_v2") for one in ("checkpoint_format", "format")
        ]
        self._is_version_1 = "gptq_v2" not in versions
        self._borrows = _gptqmodel_release(options) <= _LAST_TO_BORROW
        self._is_symmetric = options.get("sym") is True
        self._groups = [options.group("group_size", 128)]
        options.one_of("bits", *base.INTEGERS)
        options.one_of("pack_dtype", "int32")
        options.refuse_others((*CALIBRATION, "dynamic"))
        for override in options.inside("dynamic").each():  # for some of the matrices
            override.one_of("bits", *base.INTEGERS)
            override.one_of("sym", self._is_symmetric)
            self._groups.append(override.group("group_size", self._groups[0]))
            override.refuse_others(CALIBRATION)

    def describe(self, parts: StoredParts) -> tuple[tuple[int, ...], Kind]:
        words, outputs = base.require(parts, "qweight", np.int32, 2)
        bits = 32 * base.require(parts, "qzeros", np.int32, 2)[1] // max(outputs, 1)
        if bits not in base.INTEGERS:
            raise CheckpointError(f"qzeros of {parts} implies {bits} bits, which is not supported")
        return (outputs, words * 32 // bits), base.INTEGERS[bits]

    def read(self, parts: StoredParts) -> Codes:
        (outputs, inputs), kind = self.describe(parts)
        groups = [min(group or inputs, inputs) for group in self._groups]
        fitting = (one for one in groups if (-(-inputs // one),) == parts.shapes["scales"][:1])
        group, bits = next(fitting, groups[0]), BITS[kind]
        base.require_shape(parts, "scales", (-(-inputs // group), outputs))
        base.require_shape(parts, "qzeros", (-(-inputs // group), outputs * bits // 32))

        codes = base.unpacked(parts.read("qweight").T, bits)
        codes, order = base.sorted_by_group(parts, "g_idx", codes, group)
        # Symmetric zeros are known, and some of those files misstate their version.
        zeros = None if self._is_symmetric else self._zeros(parts.read("qzeros"), bits).T
        return Codes(codes, parts.read("scales").T, zeros, kind, group, order)

    def _zeros(self, words: np.ndarray, bits: int) -> np.ndarray:
        """Version 1 stores each zero less 1, and its writers differ on how a zero of 0 wraps."""
        if not self._is_version_1:
            return base.unpacked(words, bits)
        if self._borrows:  # the ones were taken from the whole word, so a 0 lowered its neighbour
            ones = np.uint32(0xFFFFFFFF // (2**bits - 1))
            return base.unpacked(words.view(np.uint32) + ones, bits)
        return (base.unpacked(words, bits) + np.int8(1)) << 8 - bits >> 8 - bits


def _gptqmodel_release(options: QuantizationOptions) -> tuple[int, ...]:
    """Empty if another program wrote the files."""
    found = re.search(r"gptqmodel:(\d+)\.(\d+)\.(\d+)", str(options.get("meta")), re.IGNORECASE)
    return tuple(map(int, found.groups())) if found else ()
