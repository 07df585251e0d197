"""An agent that uses a calculator, in 32 episodes at once, trained while they run."""

import asyncio
import operator
import random
import re
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jspec

EPISODES, UPDATES, BATCH, TURNS, LENGTH = 32, 6, 16, 3, 96
EXAMPLE = "Q: 12 times 7?\nA: <<12*7=84>> 84\n"
OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul}
WORDS = {"+": "plus", "-": "minus", "*": "times"}

llm = jspec.LLM("HuggingFaceTB/SmolLM2-135M-Instruct", batch_size=EPISODES, drafter=None)
optimizer = optax.adam(2e-5)


class Episode(NamedTuple):
    ids: list[int]
    logprobs: list[float]  # of the agent's own tokens, and NaN for the others
    versions: set[int]  # of the weights that wrote it
    reward: float


async def calculator(text: str) -> str:
    await asyncio.sleep(random.uniform(0, 0.3))  # as a real tool would take
    if call := re.search(r"(\d+) ?([-+*]) ?(\d+) ?$", text):
        return f"{OPERATIONS[call[2]](int(call[1]), int(call[3]))}>>"
    return "error>>"


async def play() -> Episode:
    a, b, sign = random.randint(11, 99), random.randint(11, 99), random.choice("+-*")
    ids = llm.tokenizer.encode(f"{EXAMPLE}Q: {a} {WORDS[sign]} {b}?\nA:")
    logprobs, versions = [np.nan] * len(ids), set()
    for _ in range(TURNS):
        # Each turn joins the running batch, and reuses the KV cache of the turns before it.
        turn = await llm.submit(ids, 12, temperature=1.0, stop=["=", "\n"])
        ids, logprobs = ids + turn.token_ids, logprobs + turn.logprobs
        versions |= set(turn.weight_versions)
        if not llm.tokenizer.decode(turn.token_ids).endswith("="):
            break
        answer = llm.tokenizer.encode(await calculator(turn.text), add_special_tokens=False)
        ids, logprobs = ids + answer, logprobs + [np.nan] * len(answer)
    return Episode(ids, logprobs, versions, turn.text.strip() == str(OPERATIONS[sign](a, b)))


@jax.jit
def update(policy, optimizer_state, ids, old_logprobs, rewards):
    def loss(policy):
        logits, old = policy(ids[:, :-1]), old_logprobs[:, 1:]
        logprobs = -optax.softmax_cross_entropy_with_integer_labels(logits, ids[:, 1:])
        # Older weights wrote some of the tokens, which importance weights correct for.
        weights = jax.lax.stop_gradient(jnp.nan_to_num(jnp.minimum(jnp.exp(logprobs - old), 2)))
        return -jnp.mean((rewards - rewards.mean())[:, None] * weights * logprobs)

    updates, optimizer_state = optimizer.update(jax.grad(loss)(policy), optimizer_state)
    return optax.apply_updates(policy, updates), optimizer_state


def train(policy, optimizer_state, episodes: list[Episode]):
    ids, logprobs = np.zeros((BATCH, LENGTH), np.int32), np.full((BATCH, LENGTH), np.nan, "f")
    for row, episode in enumerate(episodes):
        length = min(len(episode.ids), LENGTH)
        ids[row, :length], logprobs[row, :length] = episode.ids[:length], episode.logprobs[:length]
    rewards = np.array([episode.reward for episode in episodes], "f")
    llm.pause()  # the trainer has the device to itself
    policy, optimizer_state = update(policy, optimizer_state, ids, logprobs, rewards)
    llm.set_params(jax.block_until_ready(policy))
    llm.resume()  # unfinished turns go on, under the new weights
    return policy, optimizer_state


async def main() -> None:
    finished: asyncio.Queue[Episode] = asyncio.Queue(1)

    async def keep_playing() -> None:
        while True:
            await finished.put(await play())

    policy = llm.model
    optimizer_state = optimizer.init(policy)
    async with asyncio.TaskGroup() as group:
        players = [group.create_task(keep_playing()) for _ in range(EPISODES)]
        for step in range(UPDATES):
            episodes = [await finished.get() for _ in range(BATCH)]
            policy, optimizer_state = await asyncio.to_thread(
                train, policy, optimizer_state, episodes
            )
            reward = np.mean([episode.reward for episode in episodes])
            versions = sorted(set().union(*(episode.versions for episode in episodes)))
            text = llm.tokenizer.decode(episodes[-1].ids).removeprefix(EXAMPLE)
            print(f"step {step}: reward {reward:.2f}, written by weights {versions}: {text!r}")
        for player in players:
            player.cancel()  # which cancels its request
    print(llm.stats())


with llm:
    asyncio.run(main())
