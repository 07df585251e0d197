"""Tiny random models, and plain decoding written the slow and obvious way."""

import dataclasses
import functools
import json

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
import tokenizers

import jspec
from jspec._internal._pytree import Pytree
from jspec.models.checkpoints import rope_scaling
from jspec.models.config import Config, Layer, Routing
from jspec.models.decoder import Decoder

VOCAB = 24
KEY = jax.random.key(0)


@functools.cache
def decoder(seed=0, *, vocab_size=VOCAB, max_length=256, window=None, heads=4, layers=2):
    rotary = rope_scaling.from_parameters({"rope_theta": 100.0}, 8, max_length)
    config = Config(
        vocab_size=vocab_size,
        max_length=max_length,
        hidden_size=16,
        mlp_size=40,
        heads=2 * heads,
        kv_heads=heads,
        head_size=8,
        layers=(Layer(rotary, window),) * layers,
        activation="silu",
        norm_epsilon=1e-6,
        attention_scale=0.5,
        tied_head=False,
    )
    rng = np.random.default_rng(seed)

    def random(leaf):
        scale = 1.5 / leaf.shape[-1] ** 0.5
        values = scale * rng.standard_normal(leaf.shape) if leaf.ndim == 2 else np.ones(leaf.shape)
        return jax.device_put(values.astype(np.float32))

    return jax.tree.map(random, jax.eval_shape(lambda: Decoder(config)))


@functools.cache
def mixture():
    """Its first layer is dense."""
    config = decoder().config
    layers = config.layers[0], *[dataclasses.replace(config.layers[0], routed=True)] * 2
    blank = Decoder.blank(dataclasses.replace(config, layers=layers, routing=Routing(8, 2, 12)))
    ones = jax.tree.map(lambda leaf: np.full(leaf.shape, leaf.ndim == 1, np.float32), blank)
    return perturbed(ones, 0.4)


class Ids:
    """A tokenizer for prompts that are ids already."""

    encode = staticmethod(list)

    def decode(self, ids):
        return "".join(chr(ord("a") + token) for token in ids)


class DenseAttention(Pytree):
    """One head under the dense mask, so that NaN in a slot that it can't see still reaches it."""

    table: jax.Array

    vocab_size, max_length, eos_ids = VOCAB, 256, ()

    def init_cache(self, batch, capacity):
        return jnp.zeros((batch, capacity, self.table.shape[1]))

    def score(self, inputs, cache):
        x = self.table[inputs.tokens]
        cache = jspec.models.write_cache(cache, inputs.slots, x)
        weights = jax.nn.softmax(jnp.where(inputs.mask, x @ cache.mT, -jnp.inf))
        return jspec.models.Scores((weights @ cache) @ jnp.nan_to_num(self.table).T, cache)


def perturbed(model, scale=0.03):
    """A draft that agrees with `model` most of the time."""
    rng = np.random.default_rng(1)
    return jax.tree.map(
        lambda w: jax.device_put(np.asarray(w) + scale * rng.standard_normal(w.shape, "f")), model
    )


def trained(model, seed=0, rank=4, scale=0.3, **settings):
    """An adapter that changes `model`."""
    shapes = jax.eval_shape(lambda: jspec.models.create_adapter(KEY, model, rank, **settings))
    rng = np.random.default_rng(seed)
    return jax.tree.map(lambda x: scale * rng.standard_normal(x.shape, np.float32), shapes)


def edited(model, **arrays):
    """A copy of a decoder with some top-level weights replaced."""
    copy = jax.tree.map(lambda leaf: leaf, model)
    for name, value in arrays.items():
        getattr(copy, name).set_value(jnp.asarray(value, jnp.float32))
    return copy


def prompts(lengths, width=None, seed=0):
    """Right-padded prompts that repeat themselves enough for `Ngram` to matter."""
    rng = np.random.default_rng(seed)
    return rng.integers(0, VOCAB // 2, (len(lengths), width or max(lengths))), np.array(lengths)


def filtered(logits, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    """Log-probabilities after temperature and filters, in float64, by sorting."""
    logits = np.asarray(logits, np.float64)
    if temperature == 0:
        return np.where(np.arange(len(logits)) == logits.argmax(), 0.0, -np.inf)
    probs = np.exp((logits - logits.max()) / temperature)
    if 0 < top_k < len(probs):
        probs[logits < np.sort(logits)[-top_k]] = 0
    if top_p < 1:
        ranked = np.sort(probs)[::-1]
        probs[probs < ranked[np.argmax(ranked.cumsum() >= top_p * ranked.sum())]] = 0
    probs[probs < min_p * probs.max()] = 0
    with np.errstate(divide="ignore"):
        return np.log(probs / probs.sum())


_forward = jax.jit(lambda model, tokens: model(tokens))


def forward(model, ids):
    """[len(ids), V] logits with no cache."""
    width = min(model.max_length or 512, 64 if len(ids) <= 64 else 256)
    return np.asarray(_forward(model, np.pad(ids, (0, width - len(ids)))[None]))[0, : len(ids)]


def plain(model, prompt, count, key=KEY, eos_ids=(), penalties=None, **settings):
    """One row's tokens, recomputing everything for each."""
    text, new = [int(token) for token in prompt], []
    while (
        len(new) < count and len(text) < (model.max_length or 512) and not set(new) & set(eos_ids)
    ):
        logits = forward(model, text)[-1].astype(np.float64)
        if penalties:
            logits = penalties(logits, text, new)
        noise = np.asarray(jspec.gumbel_noise(key, len(new), len(logits)))
        new.append(int(np.argmax(filtered(logits, **{"temperature": 0} | settings) + noise)))
        text.append(new[-1])
    return new


def rows(out):
    """Each row's real tokens, as lists."""
    tokens, lengths = np.asarray(out.tokens), np.asarray(out.lengths)
    return [row[:length].tolist() for row, length in zip(tokens, lengths, strict=True)]


END = 256
TEMPLATE = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}<assistant>"


def save_tokenizer(folder, reverse=False):
    """One token a byte, so that characters span tokens."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet(), reverse=reverse)
    model = tokenizers.models.BPE({piece: n for n, piece in enumerate(alphabet)}, [])
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(["<end>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<end>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"chat_template": TEMPLATE}))


def save_checkpoint(folder, noise=0.0):
    """A one-layer Llama with its tokenizer, written without PyTorch."""
    shapes = {"model.embed_tokens": (260, 16), "lm_head": (260, 16), "model.norm": (16,)}
    layer = {f"self_attn.{part}_proj": (16, 16) for part in "qkvo"}
    layer |= {"mlp.gate_proj": (24, 16), "mlp.up_proj": (24, 16), "mlp.down_proj": (16, 24)}
    layer |= {"input_layernorm": (16,), "post_attention_layernorm": (16,)}
    shapes |= {f"model.layers.0.{name}": shape for name, shape in layer.items()}
    rng = np.random.default_rng(0)
    tensors = {
        f"{name}.weight": np.float32(
            (len(shape) == 1)
            + 0.5 * rng.standard_normal(shape)
            + noise * rng.standard_normal(shape)
        )
        for name, shape in shapes.items()
    }
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    config = {
        "model_type": "llama",
        "vocab_size": 260,
        "hidden_size": 16,
        "intermediate_size": 24,
        "num_hidden_layers": 1,
        "num_attention_heads": 4,
        "max_position_embeddings": 128,
        "tie_word_embeddings": False,
        "rope_theta": 1000.0,
        "eos_token_id": END,
    }
    (folder / "config.json").write_text(json.dumps(config))
    save_tokenizer(folder)
    return folder
