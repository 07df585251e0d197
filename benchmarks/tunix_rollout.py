"""GRPO rollouts of SmolLM2-135M through Tunix's `RLEngine`: jspec against Tunix's own sampler.

python -m benchmarks.tunix_rollout PROMPTS --field question

It needs the extra `tunix`. Each engine warms up on one step's prompts, and is timed on the next
ones. Tunix's `vanilla_v2` is left out: it needs paged attention, which only its Gemma 4 has.
"""

import argparse
import functools
import time

import tunix

from benchmarks import common, tunix_common
from benchmarks.tunix_common import Result
from jspec.integrations.tunix import SpeculativeRollout


def measure(engine: tunix.RLEngine, steps: list[list[str]], batch_size: int | None) -> Result:
    result = Result()
    for step, prompts in enumerate(steps):
        engine.cluster_config.rollout_config.seed = step
        began = time.perf_counter()
        tunix_common.between_steps(engine)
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
    parser.add_argument("--trained", action="store_true", help="weights that need all 32 bits")
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    tokenizer, needed = tunix_common.actors_tokenizer(), (1 + args.steps) * args.questions
    questions = tunix_common.first_questions(args.prompts, args.field, needed)
    chats = [common.chat_ids(tokenizer, question) for question in questions]
    repeated = [tokenizer.decode(ids) for ids in chats for _ in range(args.samples)]
    size = args.questions * args.samples
    steps = [repeated[start : start + size] for start in range(0, len(repeated), size)]

    actor, longest = tunix_common.load_actor(), max(map(len, chats))
    actor = tunix_common.as_if_trained(actor) if args.trained else actor
    # `vanilla` pays for all of its padding and its cache, so it gets none to spare.
    rollout_config = tunix.RolloutConfig(
        max_prompt_length=longest,
        max_tokens_to_generate=args.tokens,
        kv_cache_size=longest + args.tokens,
        return_logprobs=True,
    )

    def engine_of(rollout_engine) -> tunix.RLEngine:
        return tunix_common.engine_of(rollout_engine, actor, tokenizer, rollout_config)

    # `vanilla` goes first, so that nothing that jspec compiles in the background can slow it.
    results = {}
    for rows in args.batch_sizes:
        results["vanilla", rows] = measure(engine_of("vanilla"), steps, rows)
    for rows in args.batch_sizes:
        speculative = functools.partial(SpeculativeRollout, batch_size=rows)
        results["jspec", rows] = measure(engine_of(speculative), steps, None)
    tunix_common.report(results, "batch")
    print(
        f"{args.steps} steps of {args.questions} questions and {args.samples} samples, up to "
        f"{args.tokens} tokens at temperature {rollout_config.temperature}. {common.machine()}"
    )


if __name__ == "__main__":
    main()
