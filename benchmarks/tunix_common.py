"""What the benchmarks of Tunix share: SmolLM2-135M as an actor, its engine, and the report."""

import dataclasses

import huggingface_hub
import jax
import jax.numpy as jnp
import optax
import tunix
from flax import nnx
from tunix.models.llama3 import model as llama3
from tunix.models.llama3 import params as llama3_params
from tunix.models.qwen2 import model as qwen2

from benchmarks import common
from jspec.cli.files.prompt_file import read_prompts
from jspec.text.tokenizer import load_tokenizer

MODEL = common.smol("135M")
SHAPE = {
    "num_layers": 30,
    "vocab_size": 49152,
    "embed_dim": 576,
    "hidden_dim": 1536,
    "num_heads": 9,
    "head_dim": 64,
    "num_kv_heads": 3,
    "rope_theta": 100_000,
    "norm_eps": 1e-5,
}


@dataclasses.dataclass
class Result:
    seconds: float = 0.0
    tokens: int = 0
    logprob: float = 0.0  # the sum
    sample: str = ""

    @property
    def speed(self) -> float:
        return self.tokens / self.seconds


def one_device() -> jax.sharding.Mesh:
    return jax.sharding.Mesh([jax.devices()[:1]], ("fsdp", "tp"))


def load_actor() -> nnx.Module:
    """Tunix's Llama3 ignores `rope_theta`. Its Qwen2 doesn't, and with zero biases is a Llama."""
    folder = huggingface_hub.snapshot_download(MODEL, allow_patterns=["model.safetensors"])
    config = llama3.ModelConfig(**SHAPE, weight_tying=True)
    llama = llama3_params.create_model_from_safe_tensors(folder, config, one_device(), jnp.float32)
    config = qwen2.ModelConfig(**SHAPE, use_tied_embedding=True)
    actor = nnx.eval_shape(lambda: qwen2.Qwen2(config, rngs=nnx.Rngs(0)))
    nnx.update(actor, jax.tree.map(lambda leaf: jnp.zeros(leaf.shape), nnx.state(actor)))
    nnx.update(actor, nnx.to_pure_dict(nnx.state(llama)))
    return actor


def as_if_trained(actor: nnx.Module) -> nnx.Module:
    """Published weights fit in 16 bits, which jspec makes use of on a CPU. Updated ones don't."""
    nnx.update(actor, jax.tree.map(lambda leaf: leaf * (1 + 2**-20), nnx.state(actor)))
    return actor


def actors_tokenizer():
    tokenizer = load_tokenizer(MODEL)
    tokenizer.pad_token = "<|endoftext|>"  # its own ends a chat's turns, and Tunix would mask those
    return tokenizer


def first_questions(path: str, field: str | None, count: int) -> list[str]:
    questions = read_prompts(path, field)[:count]
    if len(questions) < count:
        raise SystemExit(f"{path} has {len(questions)} prompts, but this takes {count}")
    return questions


def engine_of(rollout_engine, actor, tokenizer, config: tunix.RolloutConfig) -> tunix.RLEngine:
    cluster = tunix.ClusterConfig(
        rollout_engine=rollout_engine,
        role_to_mesh=dict.fromkeys([tunix.Role.ACTOR, tunix.Role.ROLLOUT], one_device()),
        rollout_config=config,
        training_config=tunix.RLTrainingConfig(
            actor_optimizer=optax.sgd(0.0), eval_every_n_steps=1
        ),
    )
    return tunix.RLEngine(actor=actor, tokenizer=tokenizer, cluster_config=cluster)


def between_steps(engine: tunix.RLEngine) -> None:
    """What Tunix's learners do, but for the training itself."""
    engine.release_rollout_for_training()
    # `vanilla` reads the actor's own arrays, so it has no update to pay for.
    if tunix.rl.utils.is_sharing_weights(engine.actor_trainer.model, engine.rollout.model()):
        engine.maybe_restore_rollout_for_generation()
    else:
        engine.sync_weights()


def report(results: dict[tuple[str, int], Result], size: str) -> None:
    for (name, rows), result in results.items():
        print(f"{name}, {size} {rows}: {result.sample!r}\n")
    best = max(result.speed for (name, _), result in results.items() if name == "vanilla")
    common.print_table(
        ["engine", size, "tokens", "mean logprob", "seconds", "tokens a second", "of vanilla's"],
        [
            [
                *(name, rows, one.tokens, f"{one.logprob / one.tokens:.2f}"),
                *(f"{one.seconds:.1f}", f"{one.speed:.1f}", f"{one.speed / best:.2f}"),
            ]
            for (name, rows), one in results.items()
        ],
    )
