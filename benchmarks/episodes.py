"""Multi-turn episodes of uneven length, with slow tools.

    python -m benchmarks.episodes GSM8K_TEST [--peers float32 bfloat16]

Each way of playing them has a process of its own, and is timed after a rehearsal that compiles.
"""

import argparse
import asyncio
import json
import os
import subprocess
import sys
import time

import numpy as np

MODEL, EPISODES, LENGTH = "HuggingFaceTB/SmolLM2-135M-Instruct", 32, 1024
TOOL = "\n<|im_start|>user\nThe calculator says {}. Go on.<|im_end|>\n<|im_start|>assistant\n"


def plan(tokenizer, questions: list[str], seed: int) -> list[dict]:
    """For each turn, the most tokens to write, the tool's seconds, and what the tool says."""
    from benchmarks.common import chat_ids

    rng = np.random.default_rng(seed)

    def turn() -> dict:
        seconds = float(np.clip(rng.lognormal(0, 1), 0.1, 10))
        said = tokenizer.encode(TOOL.format(rng.integers(1000)))
        return {"budget": int(rng.integers(16, 97)), "seconds": seconds, "said": said}

    return [
        {"ids": chat_ids(tokenizer, text), "turns": [turn() for _ in range(rng.integers(1, 7))]}
        for text in questions
    ]


def at_their_own_pace(answer, episodes: list[dict], waits: bool) -> list[list[int]]:
    async def play(episode: dict) -> list[int]:
        ids = episode["ids"]
        for turn in episode["turns"]:
            ids = ids + await answer(ids, turn["budget"])
            if turn is not episode["turns"][-1]:
                await asyncio.sleep(turn["seconds"] * waits)
                ids = ids + turn["said"]
        return ids

    async def play_all() -> list[list[int]]:
        return await asyncio.gather(*map(play, episodes))

    return asyncio.run(play_all())


def submitting():
    import jspec

    llm = jspec.LLM(MODEL, batch_size=EPISODES)
    llm.warmup()

    async def answer(ids: list[int], budget: int) -> list[int]:
        return (await llm.submit(ids, budget)).token_ids

    return lambda *job: at_their_own_pace(answer, *job)


def turn_by_turn():
    """A turn's tools run at the same time, each from the moment that its answer is ready."""
    import jspec

    llm = jspec.LLM(MODEL, batch_size=EPISODES)

    def play(episodes: list[dict], waits: bool) -> list[list[int]]:
        texts = [list(episode["ids"]) for episode in episodes]
        for number in range(max(len(episode["turns"]) for episode in episodes)):
            going = [n for n, episode in enumerate(episodes) if number < len(episode["turns"])]
            turns, ready = [episodes[n]["turns"][number] for n in going], 0.0
            budgets = [turn["budget"] for turn in turns]
            for place, result in llm.as_completed(
                [texts[n] for n in going], budgets, progress=False
            ):
                texts[going[place]] += result.token_ids
                if number + 1 < len(episodes[going[place]]["turns"]):
                    texts[going[place]] += turns[place]["said"]
                    ready = max(ready, time.perf_counter() + turns[place]["seconds"] * waits)
            time.sleep(max(ready - time.perf_counter(), 0))
        return texts

    return play


def continuous_batching(dtype: str, page_size: str = "32", batch_tokens: str = "256"):
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=getattr(torch, dtype))
    settings = transformers.ContinuousBatchingConfig(
        page_size=int(page_size),
        num_blocks=EPISODES * LENGTH // int(page_size),
        max_batch_tokens=int(batch_tokens),
    )
    manager = model.init_continuous_batching(continuous_batching_config=settings)
    manager.start()
    names = map(str, range(10**9))

    async def answer(ids: list[int], budget: int) -> list[int]:
        name, done = next(names), asyncio.get_running_loop().create_future()
        manager.register_result_handler(name, done.set_result)
        manager.add_request(ids, name, budget)
        return list((await done).generated_tokens)

    return lambda *job: at_their_own_pace(answer, *job)


def serve(player: str, *settings: str) -> None:
    rehearsal, episodes = json.load(sys.stdin)
    play = globals()[player](*settings)
    play(rehearsal, False)
    began = time.perf_counter()
    texts = play(episodes, True)
    print(json.dumps({"seconds": time.perf_counter() - began, "texts": texts}), flush=True)
    os._exit(0)  # transformers' manager would keep the process alive


def main() -> None:
    from benchmarks import common
    from jspec.cli.files.prompt_file import read_prompts
    from jspec.text.tokenizer import load_tokenizer

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("questions")
    parser.add_argument("--peers", nargs="*", default=[], help="DTYPE[:PAGE_SIZE:BATCH_TOKENS]")
    parser.add_argument("--no-batches", action="store_true", help="leave out turn by turn")
    args = parser.parse_args()
    tokenizer, questions = load_tokenizer(MODEL), read_prompts(args.questions, "question")
    episodes = plan(tokenizer, questions[:EPISODES], 0)
    rehearsal = plan(tokenizer, questions[EPISODES:][:EPISODES], 1)

    def timed(*player: str, rehearsal=rehearsal) -> dict:
        command = [sys.executable, "-m", "benchmarks.episodes", "--serve", *player]
        job = json.dumps([rehearsal, episodes])
        printed = subprocess.run(command, input=job, text=True, stdout=subprocess.PIPE, check=True)
        return json.loads(printed.stdout.splitlines()[-1])

    short = [one | {"turns": one["turns"][:1]} for one in rehearsal[:2]]
    runs = {"`submit`": timed("submitting", rehearsal=short)}
    if not args.no_batches:
        runs["turn by turn"] = timed("turn_by_turn")
    for peer in args.peers:
        player = "continuous_batching", *peer.split(":")
        runs[f"transformers, {peer}"] = timed(*player, rehearsal=short)

    ours, turns = runs["`submit`"], [turn for one in episodes for turn in one["turns"]]
    print(
        f"{common.machine()}\n{len(turns)} turns, {sum(map(len, ours['texts']))} tokens in all.\n"
    )
    rows = []
    for name, run in runs.items():
        same = sum(a == b for a, b in zip(ours["texts"], run["texts"], strict=True))
        ratio = run["seconds"] / ours["seconds"]
        rows.append([name, f"{run['seconds']:.1f}", f"{ratio:.2f}", f"{same} of {EPISODES}"])
    common.print_table(["", "seconds", "`submit`'s speed against it", "same tokens"], rows)


if __name__ == "__main__":
    serve(*sys.argv[2:]) if sys.argv[1:2] == ["--serve"] else main()
