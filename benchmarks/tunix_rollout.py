"""GRPO rollouts of SmolLM2-135M through Tunix's `RLEngine`: jspec against Tunix's own sampler.

python -m benchmarks.tunix_rollout PROMPTS --field question

It needs the extra `tunix`. Each engine warms up on one step's prompts, and is timed on the next
ones. Tunix's `vanilla_v2` is left out: it needs paged attention, which only its Gemma 4 has.
"""

import argparse
import dataclasses
import functools
import time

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
from jspec.cli.prompt_file import read_prompts
from jspec.integrations.tunix import SpeculativeRollout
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


def load_actor(mesh) -> nnx.Module:
    """Tunix's Llama3 ignores `rope_theta`. Its Qwen2 doesn't, and with zero biases is a Llama."""
    folder = huggingface_hub.snapshot_download(MODEL, allow_patterns=["model.safetensors"])
    config = llama3.ModelConfig(**SHAPE, weight_tying=True)
    llama = llama3_params.create_model_from_safe_tensors(folder, config, mesh, jnp.float32)
    config = qwen2.ModelConfig(**SHAPE, use_tied_embedding=True)
    actor = nnx.eval_shape(lambda: qwen2.Qwen2(config, rngs=nnx.Rngs(0)))
    nnx.update(actor, jax.tree.map(lambda leaf: jnp.zeros(leaf.shape), nnx.state(actor)))
    nnx.update(actor, nnx.to_pure_dict(nnx.state(llama)))
    return actor


def measure(engine: tunix.RLEngine, steps: list[list[str]], batch_size: int | None) -> Result:
    """Does for each step what Tunix's learner does, but for the training itself."""
    # `vanilla` reads the actor's own arrays, so it has no update to pay for.
    syncs = not tunix.rl.utils.is_sharing_weights(
        engine.actor_trainer.model, engine.rollout.model()
    )
    result = Result()
    for step, prompts in enumerate(steps):
        engine.cluster_config.rollout_config.seed = step
        began = time.perf_counter()
        engine.release_rollout_for_training()
        if syncs:
            engine.sync_weights()
        else:
            engine.maybe_restore_rollout_for_generation()
        output = engine.generate(prompts, micro_batch_size=batch_size)
        if step > 0:
            result.seconds += time.perf_counter() - began
            result.tokens += sum(map(len, output.tokens))
            result.logprob += float(sum(map(sum, output.logprobs)))
            result.sample = output.text[0]
    return result


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prompts", help="a prompt file")
    parser.add_argument("--field", help="the key or column of the prompt")
    parser.add_argument("--steps", type=int, default=2, help="that are timed")
    parser.add_argument("--questions", type=int, default=2, help="in a step")
    parser.add_argument("--samples", type=int, default=8, help="for each question")
    parser.add_argument("--tokens", type=int, default=128, help="the most in a completion")
    parser.add_argument(
        "--batch-sizes", type=int, nargs="+", default=[8, 16], help="each engine tries all"
    )
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    tokenizer = load_tokenizer(MODEL)
    tokenizer.pad_token = "<|endoftext|>"  # its own ends a chat's turns, and Tunix would mask those
    needed = (1 + args.steps) * args.questions
    questions = read_prompts(args.prompts, args.field)[:needed]
    if len(questions) < needed:
        raise SystemExit(f"{args.prompts} has {len(questions)} prompts, but this takes {needed}")
    chats = [common.chat_ids(tokenizer, question) for question in questions]
    repeated = [tokenizer.decode(ids) for ids in chats for _ in range(args.samples)]
    size = args.questions * args.samples
    steps = [repeated[start : start + size] for start in range(0, len(repeated), size)]

    mesh = jax.sharding.Mesh([jax.devices()[:1]], ("fsdp", "tp"))
    actor, longest = load_actor(mesh), max(map(len, chats))
    # `vanilla` pays for all of its padding and its cache, so it gets none to spare.
    rollout_config = tunix.RolloutConfig(
        max_prompt_length=longest,
        max_tokens_to_generate=args.tokens,
        kv_cache_size=longest + args.tokens,
        return_logprobs=True,
    )

    def engine_of(rollout_engine) -> tunix.RLEngine:
        cluster = tunix.ClusterConfig(
            rollout_engine=rollout_engine,
            role_to_mesh={tunix.Role.ACTOR: mesh, tunix.Role.ROLLOUT: mesh},
            rollout_config=rollout_config,
            training_config=tunix.RLTrainingConfig(
                actor_optimizer=optax.sgd(0.0), eval_every_n_steps=1
            ),
        )
        return tunix.RLEngine(actor=actor, tokenizer=tokenizer, cluster_config=cluster)

    # `vanilla` goes first, so that nothing that jspec compiles in the background can slow it.
    results = {}
    for rows in args.batch_sizes:
        results["vanilla", rows] = measure(engine_of("vanilla"), steps, rows)
    for rows in args.batch_sizes:
        speculative = functools.partial(SpeculativeRollout, batch_size=rows)
        results["jspec", rows] = measure(engine_of(speculative), steps, None)
    report(results)
    print(
        f"{args.steps} steps of {args.questions} questions and {args.samples} samples, up to "
        f"{args.tokens} tokens at temperature {rollout_config.temperature}. {common.machine()}"
    )


def report(results: dict[tuple[str, int], Result]) -> None:
    for (name, rows), result in results.items():
        print(f"{name}, batch {rows}: {result.sample!r}\n")
    best = max(result.speed for (name, _), result in results.items() if name == "vanilla")
    common.print_table(
        ["engine", "batch", "tokens", "mean logprob", "seconds", "tokens a second", "of vanilla's"],
        [
            [
                *(name, rows, one.tokens, f"{one.logprob / one.tokens:.2f}"),
                *(f"{one.seconds:.1f}", f"{one.speed:.1f}", f"{one.speed / best:.2f}"),
            ]
            for (name, rows), one in results.items()
        ],
    )


if __name__ == "__main__":
    main()
