"""Quantised checkpoints, written from each format's description, code by code."""

import json
import shutil

import jax.numpy as jnp
import numpy as np
from safetensors.numpy import load_file, save_file

_ROUTERS = ("mlp.gate.weight", "router.proj.weight")


def words(codes, bits, order=None):
    """Unsigned codes, packed along the last axis."""
    each = codes.astype(np.uint32).reshape(len(codes), -1, 32 // bits)
    places = enumerate(order or range(32 // bits))
    return sum(each[..., code] << np.uint32(bits * place) for place, code in places).view(np.int32)


def rounded(weights, bits, owners, symmetric):
    """Unsigned codes [N, K], scales and zeros [N, G], and the values that they stand for."""
    rng, shape = np.random.default_rng(weights.shape), (len(weights), owners.max() + 1)
    scales = np.float16(abs(weights).max() * rng.uniform(1, 2, shape) / 2**bits)
    zeros = 2 ** (bits - 1) + (0 if symmetric else 1) * rng.integers(-2, 3, shape)
    zeros[0, 0] *= symmetric
    codes = np.clip(np.round(weights / scales[:, owners]) + zeros[:, owners], 0, 2**bits - 1)
    return codes, scales, zeros, (codes - zeros[:, owners]) * np.float32(scales[:, owners])


def gptq(weights, bits=4, group_size=32, sym=False, desc_act=False, stores=None, **config):
    """`stores` is the rule that the zeros follow, whatever the config says."""
    inputs = weights.shape[1]
    owners = np.arange(inputs, dtype=np.int32) // (inputs if group_size == -1 else group_size)
    owners = np.random.default_rng(0).permutation(owners) if desc_act else owners
    codes, scales, zeros, values = rounded(weights, bits, owners, sym)
    if (stores or config.get("checkpoint_format")) == "gptq_v2":
        qzeros = words(zeros.T, bits)
    elif stores == "each less 1":
        qzeros = words((zeros.T - 1) % 2**bits, bits)
    else:  # as GPTQModel does up to 7.7
        qzeros = words(zeros.T, bits) - words(np.ones_like(zeros.T), bits)
    tensors = {"qweight": words(codes, bits).T, "qzeros": qzeros, "scales": scales.T}
    config |= {"bits": bits, "group_size": group_size, "sym": sym, "desc_act": desc_act}
    return tensors | {"g_idx": owners}, values, config


def awq(weights):
    codes, scales, zeros, values = rounded(weights, 4, np.arange(weights.shape[1]) // 32, False)
    qweight, qzeros = (words(x.T, 4, [0, 2, 4, 6, 1, 3, 5, 7]) for x in (codes, zeros))
    config = {"bits": 4, "group_size": 32, "version": "GEMM", "zero_point": True}
    return {"qweight": qweight, "qzeros": qzeros, "scales": scales.T}, values, config


def fp8(weights, weight_block_size=None, scale_dtype="float32"):
    (*stack, outputs, inputs), block = weights.shape, weight_block_size or weights.shape[-2:]
    rows, columns = np.arange(outputs)[:, None] // block[0], np.arange(inputs) // block[1]
    shape = *stack, rows.max() + 1, columns.max() + 1
    scales = (2 ** np.random.default_rng(0).uniform(-7, -4, shape)).astype(jnp.dtype(scale_dtype))
    spread = scales.astype(np.float32)[..., rows, columns]
    codes = (weights / spread).astype(jnp.float8_e4m3fn)
    tensors = {"weight": codes, "weight_scale_inv": scales}
    if weight_block_size is None:
        tensors |= {"weight_scale_inv": scales.reshape(stack), "activation_scale": np.ones((), "f")}
    config = {"fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": weight_block_size}
    return tensors, codes.astype(np.float32) * spread, config


def write(plain, method, skip=(), **options):
    """Two folders beside `plain`: a quantised checkpoint, and one that holds its values."""
    narrow, wide = plain.with_name("narrow"), plain.with_name("wide")
    config = json.loads((plain / "config.json").read_text())
    stored, values = load_file(plain / "model.safetensors"), {}
    for name, weights in list(stored.items()):
        is_stack, is_gpt2 = name.endswith("_proj"), ".h." in name
        is_linear = weights.ndim == 2 and ("layers." in name or is_gpt2)
        is_small = method is not fp8 and any(size % 8 for size in weights.shape)
        is_left = is_small or name.endswith(_ROUTERS) or any(part in name for part in skip)
        if (is_linear or (is_stack and method is fp8)) and not is_left:
            del stored[name]
            tensors, exact, stated = method(weights.T if is_gpt2 else weights, **options)
            values[name] = np.float32(exact.T if is_gpt2 else exact)
            for part, tensor in tensors.items():
                end = part.removeprefix("weight") if part.startswith("weight") else f"_{part}"
                stored[name + end if is_stack else name.removesuffix("weight") + part] = tensor
    values = load_file(plain / "model.safetensors") | values
    for folder, tensors in (narrow, stored), (wide, values):
        shutil.copytree(plain, folder, dirs_exist_ok=True)
        tensors = {name: np.array(tensor, order="C") for name, tensor in tensors.items()}
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config["quantization_config"] = stated | {"quant_method": method.__name__}
    (narrow / "config.json").write_text(json.dumps(config))
    return narrow, wide
