"""Multi-turn episodes of SmolLM2-135M under Tunix's orchestrator: jspec against Tunix's sampler.

python -m benchmarks.tunix_agents PROMPTS --field question

It needs the extra `tunix`. As under the agentic learners, each turn is one call from a pool's
thread. The learners would give `vanilla` a new length, and so a compilation, with nearly every
call. Here each turn has one length, and nothing that `vanilla` compiles is timed.
"""

import argparse
import asyncio
import dataclasses
import functools
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import tunix
from tunix.rl.agentic.agents.model_agent import ModelAgent
from tunix.rl.agentic.environments.base_environment import BaseTaskEnv, EnvStepResult
from tunix.rl.agentic.parser.chat_template_parser.parser import QwenChatTemplateParser
from tunix.rl.agentic.pipeline.rollout_orchestrator import RolloutOrchestrator
from tunix.rl.agentic.utils import RolloutSyncLock

from benchmarks import common, tunix_common
from benchmarks.tunix_common import Result
from jspec.integrations.tunix import SpeculativeRollout

SYSTEM = "You solve word problems in a few short steps."
REPLIES = ["Check that. What is the next step?", "So what is the final answer?"]
TURNS = len(REPLIES) + 1


class ChatML(QwenChatTemplateParser):
    def update_assistant_end_tokens(self, tokens):
        """Both engines leave out the token that ends a turn."""
        return np.append(tokens, self.tokenizer.eos_token_id).astype(np.int32), 1


class Tutor(BaseTaskEnv):
    """It replies at once, so that only the rollouts are timed."""

    def _initial_observation(self):
        return self.task["question"]

    def _step_impl(self, action):
        reply = REPLIES[self.step_count - 1] if self.step_count < TURNS else None
        return EnvStepResult(observation=reply, reward=0.0, done=reply is None, info={})


async def episodes(engine, parser, lengths, questions, samples: int, at_once: int) -> list[dict]:
    """`lengths` are the most tokens in each turn's prompt."""

    def model_call(chat, env, *, prompt_token_ids=None, **_):
        # With one seed, `vanilla` would write the same episode for a whole group.
        seed = env.extra_kwargs["pair_index"] * TURNS + env.step_count
        config = dataclasses.replace(
            engine.cluster_config.rollout_config,
            max_prompt_length=lengths[env.step_count],
            seed=seed,
        )
        if chat is None:
            return engine.rollout.generate(None, config, prompt_token_ids=[prompt_token_ids])
        return engine.rollout.generate([parser.parse(chat, True, True)], config)

    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(at_once + 1))
    orchestrator = RolloutOrchestrator(
        rollout_sync_lock=RolloutSyncLock(),
        engine_kwargs={
            "model_call": model_call,
            "tokenizer": engine.tokenizer,
            "chat_parser": parser,
        },
        max_concurrency=at_once,
    )
    pairs = [
        (ModelAgent(SYSTEM), Tutor({"question": text}, max_steps=TURNS, group_id=g, pair_index=i))
        for g, text in enumerate(questions)
        for i in range(samples)
    ]
    producer = asyncio.create_task(
        orchestrator.run_producers_from_stream(
            pairs,
            num_generations=samples,
            group_key_fn=lambda _, env, __: env.extra_kwargs["group_id"],
            collect_mode="Token",
        )
    )
    await asyncio.sleep(0)  # the producer makes the queue that is read here
    finished = [item.traj async for group in orchestrator.yield_batches(samples) for item in group]
    await producer
    return finished


def measure(engine: tunix.RLEngine, run, *arguments) -> Result:
    began = time.perf_counter()
    tunix_common.between_steps(engine)
    finished = asyncio.run(run(engine, *arguments))
    return Result(
        seconds=time.perf_counter() - began,
        tokens=int(sum(one["conversation_masks"].sum() for one in finished)),
        logprob=float(sum(one["old_logprobs"].sum() for one in finished)),
        sample=engine.tokenizer.decode(finished[0]["conversation_tokens"].tolist()),
    )


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prompts", help="a prompt file")
    parser.add_argument("--field", help="the key or column of the prompt")
    parser.add_argument("--questions", type=int, default=2, help="in a step")
    parser.add_argument("--samples", type=int, default=4, help="episodes for each question")
    parser.add_argument("--tokens", type=int, default=40, help="the most in a turn")
    parser.add_argument(
        "--at-once", type=int, nargs="+", default=[1, 8], help="episodes; vanilla tries all"
    )
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    tokenizer = tunix_common.actors_tokenizer()
    questions = tunix_common.first_questions(args.prompts, args.field, 2 * args.questions)
    to_warm_up, timed = questions[: args.questions], questions[args.questions :]
    parser = ChatML(tokenizer)

    def length_of(*messages: tuple[str, str]) -> int:
        chat = [{"role": role, "content": content} for role, content in messages]
        return len(tokenizer.encode(parser.parse(chat, add_generation_prompt=True)))

    # `vanilla` pays for all of its padding and its cache, so it gets none to spare.
    first = max(length_of(("system", SYSTEM), ("user", text)) for text in questions)
    more = [args.tokens + 1 + length_of(("user", reply)) for reply in REPLIES]
    lengths = np.cumsum([first, *more]).tolist()
    config = tunix.RolloutConfig(
        max_tokens_to_generate=args.tokens,
        kv_cache_size=lengths[-1] + args.tokens,
        return_logprobs=True,
    )
    actor = tunix_common.as_if_trained(tunix_common.load_actor())

    def run(engine, *arguments):
        return episodes(engine, parser, lengths, *arguments)

    # `vanilla` goes first, so that nothing that jspec compiles in the background can slow it.
    results, engine = {}, tunix_common.engine_of("vanilla", actor, tokenizer, config)
    measure(engine, run, to_warm_up[:1], 1, 1)
    for at_once in args.at_once:
        results["vanilla", at_once] = measure(engine, run, timed, args.samples, at_once)
    at_once = max(args.at_once)
    speculative = functools.partial(SpeculativeRollout, batch_size=at_once)
    engine = tunix_common.engine_of(speculative, actor, tokenizer, config)
    measure(engine, run, to_warm_up, args.samples, at_once)
    results["jspec", at_once] = measure(engine, run, timed, args.samples, at_once)
    tunix_common.report(results, "at once")
    print(
        f"{args.samples} episodes for each of {args.questions} questions, with {TURNS} turns of up "
        f"to {args.tokens} tokens at temperature {config.temperature}. {common.machine()}"
    )


if __name__ == "__main__":
    main()
