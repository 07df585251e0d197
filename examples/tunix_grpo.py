"""GRPO in Tunix, with jspec's rollouts. A tiny Qwen3 learns to answer with vowels."""

import string

import jax
import numpy as np
import optax
import tunix
from flax import nnx
from tunix.models.qwen3.model import ModelConfig, Qwen3

from jspec.integrations.tunix import SpeculativeRollout

STEPS, LENGTH = 12, 16
SYMBOLS = "_$" + string.ascii_lowercase


class Letters:
    """Stands in for a Hugging Face or SentencePiece tokenizer."""

    def encode(self, text):
        return [SYMBOLS.index(letter) for letter in text]

    def decode(self, ids):
        return "".join(SYMBOLS[token] for token in ids)

    def pad_id(self):
        return SYMBOLS.index("_")

    def eos_id(self):
        return SYMBOLS.index("$")

    def bos_id(self):
        return None


history: list[float] = []


def vowels(completions, **_):
    rewards = [sum(letter in "aeiou" for letter in text) / LENGTH for text in completions]
    history.append(float(np.mean(rewards)))
    print(f"step {len(history):2}: reward {history[-1]:.2f}, such as {completions[0]!r}")
    return rewards


config = ModelConfig(
    num_layers=1,
    vocab_size=len(SYMBOLS),
    embed_dim=32,
    hidden_dim=64,
    num_heads=2,
    head_dim=16,
    num_kv_heads=1,
    rope_theta=10_000,
    norm_eps=1e-6,
)
mesh = jax.sharding.Mesh([jax.devices()[:1]], ("fsdp", "tp"))
cluster = tunix.ClusterConfig(
    rollout_engine=SpeculativeRollout,  # the only line that jspec changes
    role_to_mesh={tunix.Role.ACTOR: mesh, tunix.Role.ROLLOUT: mesh},
    rollout_config=tunix.RolloutConfig(max_prompt_length=8, max_tokens_to_generate=LENGTH),
    training_config=tunix.RLTrainingConfig(
        actor_optimizer=optax.adam(0.02), max_steps=STEPS, eval_every_n_steps=STEPS
    ),
)
actor = Qwen3(config, rngs=nnx.Rngs(0))
engine = tunix.RLEngine(actor=actor, tokenizer=Letters(), cluster_config=cluster)
learner = tunix.GRPOLearner(engine, tunix.GRPOConfig(num_generations=8, beta=0.0), vowels)
learner.train([{"prompts": np.array(["say", "sing", "hum", "call"])}] * STEPS)
assert history[-1] > 2 * history[0]
