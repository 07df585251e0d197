"""`jspec serve`, against the same requests in process and against other servers.

python -m benchmarks.serving clients PROMPTS [--peer NAME=COMMAND ...]
python -m benchmarks.serving crowd
python -m benchmarks.serving stalls

A peer's command has `{port}` where its port goes. The servers take turns in each round, since a
shared host's speed drifts.
"""

import argparse
import asyncio
import contextlib
import dataclasses
import functools
import io
import json
import shlex
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import aiohttp
import numpy as np

import jspec
from benchmarks import common
from jspec.cli.files.prompt_file import read_prompts
from jspec.server import limits
from jspec.text.tokenizer import load_tokenizer

MODEL = common.smol("135M")
CLIENTS, NEW_TOKENS, LENGTH = 16, 96, 512
CROWD, CROWD_ROUNDS = 200, 10


@dataclasses.dataclass
class Answer:
    text: str
    tokens: int
    first_token_seconds: float


@contextlib.contextmanager
def serving(command: str):
    """The server's URL and its process, once it is healthy."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    words, url = shlex.split(command.replace("{port}", str(port))), f"http://127.0.0.1:{port}"

    async def wait_until_healthy() -> None:
        async with aiohttp.ClientSession() as session:
            while process.poll() is None:
                with contextlib.suppress(aiohttp.ClientError):
                    if (await session.get(f"{url}/health")).ok:
                        return
                await asyncio.sleep(0.5)
        log.seek(0)
        raise SystemExit(f"{command} failed:\n{log.read()[-2000:]}")

    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(words, stdout=log, stderr=log)
        try:
            asyncio.run(wait_until_healthy())
            yield url, process
        finally:
            process.kill()
            process.wait()


def jspec_command(model: str, rows: int, length: int) -> str:
    flags = f"--port {{port}} --batch-size {rows} --warmup {length}"
    return f"{sys.executable} -m jspec serve {model} {flags}"


async def chunks_of(response: aiohttp.ClientResponse):
    response.raise_for_status()
    async for line in response.content:
        if line.startswith(b"data: {"):
            yield json.loads(line.removeprefix(b"data: "))


async def over_http(session: aiohttp.ClientSession, url: str, chat: list[dict]) -> Answer:
    body = {"model": MODEL, "messages": chat, "max_tokens": NEW_TOKENS, "temperature": 0}
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    began, answer = time.perf_counter(), Answer("", 0, 0.0)
    async with session.post(f"{url}/v1/chat/completions", json=body) as response:
        async for chunk in chunks_of(response):
            answer.text += "".join(one["delta"].get("content") or "" for one in chunk["choices"])
            answer.tokens = (chunk.get("usage") or {}).get("completion_tokens", answer.tokens)
            if answer.text and not answer.first_token_seconds:
                answer.first_token_seconds = time.perf_counter() - began
    return answer


async def in_process(llm: jspec.LLM, chat: list[dict]) -> Answer:
    """Awaited whole, which is the cheapest way."""
    result = await llm.submit(chat, NEW_TOKENS)
    return Answer(result.text, len(result.token_ids), float("nan"))


async def play(ask, chats: list[list[dict]]) -> tuple[float, list[Answer]]:
    """A round. Each client asks its next question as soon as it has an answer."""

    async def client(own: list[list[dict]]) -> list[Answer]:
        return [await ask(chat) for chat in own]

    began = time.perf_counter()
    each = await asyncio.gather(*(client(chats[n::CLIENTS]) for n in range(CLIENTS)))
    return time.perf_counter() - began, [one for own in each for one in own]


async def play_over_http(url: str, chats: list[list[dict]]) -> tuple[float, list[Answer]]:
    async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout()) as session:
        return await play(functools.partial(over_http, session, url), chats)


def clients(args: argparse.Namespace) -> None:
    """Every round has other prompts, so that no cache or drafter has seen an answer."""
    chats = [[{"role": "user", "content": text}] for text in read_prompts(args.prompts, args.field)]
    rounds = [chats[:CLIENTS]]
    rounds += [chats[CLIENTS * (1 + 2 * n) :][: 2 * CLIENTS] for n in range(args.rounds)]
    commands = {"`jspec serve`": jspec_command(MODEL, CLIENTS, LENGTH)}
    commands |= dict(peer.split("=", 1) for peer in args.peer)

    with jspec.LLM(MODEL, batch_size=CLIENTS) as llm, contextlib.ExitStack() as servers:
        llm.warmup()
        players = {"in process": functools.partial(play, functools.partial(in_process, llm))}
        for name, command in commands.items():
            url, _ = servers.enter_context(serving(command))
            players[name] = functools.partial(play_over_http, url)
        played = [
            {name: asyncio.run(player(own)) for name, player in players.items()} for own in rounds
        ]
    runs = {name: [one[name] for one in played[1:]] for name in players}  # the first only warms up

    def speed(run: list) -> float:
        return sum(one.tokens for _, own in run for one in own) / sum(seconds for seconds, _ in run)

    expected, rows = [one.text for _, own in runs["in process"] for one in own], []
    for name, run in runs.items():
        answers = [one for _, own in run for one in own]
        waits = [one.first_token_seconds for one in answers]
        same = sum(
            one.text.strip() == text.strip() for one, text in zip(answers, expected, strict=True)
        )
        each = ", ".join(f"{speed([one]):.0f}" for one in run)
        rows.append(
            [
                *(
                    name,
                    f"{speed(run):.1f} ({each})",
                    f"{speed(runs['`jspec serve`']) / speed(run):.2f}",
                ),
                *(
                    f"{statistics.median(waits):.2f}",
                    f"{max(waits):.2f}",
                    f"{same} of {len(answers)}",
                ),
            ]
        )
    header = ["", "tokens a second (each round)", "the server's speed against it"]
    common.print_table([*header, "first token, median s", "longest", "same text"], rows)


NONSENSE = (
    b"\xff{",
    b"[" * 5000,
    b'{"prompt": 7}',
    b'{"prompt": [99999]}',
    b'{"prompt": [1], "n": 1000000000}',
    b'{"prompt": [1], "structured_outputs": {"regex": "("}}',
)


def save_tiny_llama(folder: str, vocab_size: int = 4096, context: int = 2048) -> None:
    """With random weights that are large enough for a prompt to decide its answer."""
    import transformers

    sizes = {"vocab_size": vocab_size, "hidden_size": 32, "intermediate_size": 64}
    sizes["max_position_embeddings"] = context
    config = transformers.LlamaConfig(
        **sizes, num_hidden_layers=1, num_attention_heads=2, initializer_range=0.5
    )
    transformers.set_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer = load_tokenizer(MODEL)
    tokenizer.chat_template = (
        "{% if tools %}<tool_call>{{ tools | tojson }}{% endif %}" + tokenizer.chat_template
    )
    tokenizer.save_pretrained(folder)


def crowd(_: argparse.Namespace) -> None:
    """Of the clients of a tiny random model, a third hang up and a tenth send nonsense."""
    rng = np.random.default_rng(0)

    async def client(session: aiohttp.ClientSession, url: str, number: int, body: dict):
        url = f"{url}/v1/completions"
        if number % 10 == 1:
            async with session.post(url, data=NONSENSE[number // 10 % len(NONSENSE)]) as response:
                assert response.status == 400 and (await response.json())["error"]["message"]
        elif number % 3 == 0 or number % 30 == 2:  # the second for those that nonsense took
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(rng.exponential(0.3)):
                    endless = body | {"max_tokens": 150, "stream": number % 2 == 0}
                    async with session.post(url, json=endless) as response:
                        await response.content.readany()
                        response.close()
        else:
            async with session.post(url, json=body | {"stream": True}) as response:
                parts = [chunk["choices"][0] async for chunk in chunks_of(response)]
            return [token for part in parts for token in part["token_ids"]]

    async def one_round(url: str, bodies: list[dict]) -> tuple[list, str]:
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
            answers = await asyncio.gather(
                *(client(session, url, *one) for one in enumerate(bodies))
            )
            await asyncio.sleep(0.5)
            return answers, await (await session.get(f"{url}/metrics")).text()

    def metric(text: str, name: str) -> int:
        return int(float(next(x for x in text.splitlines() if x.startswith(name)).split()[-1]))

    with tempfile.TemporaryDirectory() as folder:
        save_tiny_llama(folder)
        llm, rows = jspec.LLM(folder, batch_size=32, drafter=None), []
        with serving(jspec_command(folder, 32, 256)) as (url, process):
            for _round in range(CROWD_ROUNDS):
                prompts = [
                    rng.integers(100, 4096, rng.integers(1, 100)).tolist() for _ in range(CROWD)
                ]
                seeds, budgets = (
                    rng.integers(1, 2**31, CROWD).tolist(),
                    rng.integers(1, 64, CROWD).tolist(),
                )
                bodies = [
                    {"prompt": prompt, "seed": seed, "max_tokens": budget, "return_token_ids": True}
                    for prompt, seed, budget in zip(prompts, seeds, budgets, strict=True)
                ]
                answers, metrics = asyncio.run(one_round(url, bodies))
                expected = llm.complete(
                    prompts, budgets, seed=seeds, temperature=1.0, progress=False
                )
                right = [a == b for a, b in zip(answers, expected, strict=True) if a is not None]
                status = Path(f"/proc/{process.pid}/status").read_text()
                left = sum(
                    metric(metrics, f"vllm:num_requests_{x}") for x in ("running", "waiting")
                )
                rows.append(
                    [
                        *(
                            f"{sum(right)} of {len(right)}",
                            metric(metrics, "jspec:request_cancelled"),
                            left,
                        ),
                        int(status.split("RssAnon:")[1].split()[0]) * 1024 // 10**6,
                    ]
                )
    common.print_table(
        ["right answers", "cancelled so far", "left running", "the server's MB"], rows
    )


def hard_bodies() -> dict[str, tuple[str, dict]]:
    """By name, a route and a body that is as much work of one kind as the limits allow."""
    text, chat = {"prompt": "Hi", "max_tokens": 1}, {"max_tokens": 1}
    ids, values = [1234] * (limits.MOST_COMMAS - 9), limits.MOST_NESTINGS - 99
    turns = [{"role": "user", "content": "word " * 20}] * limits.MOST_MESSAGES
    fields = {f"field{n}": {"type": "string"} for n in range(64)}
    function = {"parameters": {"type": "object", "properties": fields}, "strict": True}
    tools = [{"function": function | {"name": f"f{n}"}} for n in range(limits.MOST_TOOLS)]
    words = [f"word{n}" for n in range(limits.MOST_ALTERNATIVES)]
    scored = text | {"prompt": ids[:4000]}
    return {
        "2 million ids": ("v1/completions", text | {"prompt": ids}),
        "the same in 256 prompts": (
            "v1/completions",
            text | {"prompt": [ids[:8100]] * 256, "max_tokens": 99},
        ),
        "262,144 ids to detokenize": ("detokenize", {"tokens": ids[: limits.MOST_LISTED_TOKENS]}),
        "2 million strings in `user`": ("v1/completions", text | {"user": ["abc"] * len(ids)}),
        "262,000 lists in `user`": ("v1/completions", text | {"user": [[0.5] * 7] * values}),
        "16 MB of text": ("v1/completions", text | {"prompt": "é " * 2_000_000}),
        "a million characters to tokenize": (
            "tokenize",
            {"prompt": "1" * 10**6, "return_token_strs": True},
        ),
        "8,192 messages": ("v1/chat/completions", chat | {"messages": turns}),
        "the same as a response's input": ("v1/responses", {"input": turns}),
        "256 tools": ("v1/chat/completions", chat | {"messages": turns[:1], "tools": tools}),
        "65,536 choices": ("v1/completions", text | {"structured_outputs": {"choice": words}}),
        "a schema with 60,000 values": (
            "v1/completions",
            text | {"structured_outputs": {"json": {"enum": words[:60_000]}}},
        ),
        "a grammar with new end tokens": (
            "v1/completions",
            text | {"structured_outputs": {"regex": "a"}, "stop_token_ids": [9]},
        ),
        "262,144 allowed tokens": (
            "v1/completions",
            text | {"allowed_token_ids": ids[: limits.MOST_LISTED_TOKENS]},
        ),
        "a million `prompt_logprobs`": ("v1/completions", scored | {"prompt_logprobs": 256}),
        "the same by `echo`": ("v1/completions", scored | {"echo": True, "logprobs": 256}),
    }


def stalls(_: argparse.Namespace) -> None:
    """The longest wait for `/health` while a tiny random model's server deals with each body."""

    async def longest_wait(url: str, route: str, body: bytes) -> tuple[int, float]:
        async def send() -> int:
            async with session.post(f"{url}/{route}", data=io.BytesIO(body)) as response:
                async for _ in response.content.iter_any():
                    pass
                return response.status

        async with aiohttp.ClientSession() as session:
            sending, longest = asyncio.create_task(send()), 0.0
            while not sending.done():
                began = time.perf_counter()
                await (await session.get(f"{url}/health")).read()
                longest = max(longest, time.perf_counter() - began)
                await asyncio.sleep(0.01)
            return sending.result(), longest

    with tempfile.TemporaryDirectory() as folder:
        save_tiny_llama(folder, 49152, 8192)
        with serving(jspec_command(folder, 8, 256)) as (url, _process):
            rows = []
            for name, (route, body) in hard_bodies().items():
                data = json.dumps(body, separators=(",", ":")).encode()
                status, wait = asyncio.run(longest_wait(url, route, data))
                rows.append([name, f"{len(data) / 1e6:.1f}", status, f"{wait:.2f}"])
    common.print_table(["body", "MB", "status", "longest wait, s"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["clients", "crowd", "stalls"])
    parser.add_argument("prompts", nargs="?")
    parser.add_argument("--field", help="the key or column of the prompt")
    parser.add_argument("--rounds", type=int, default=6, help="that are timed")
    parser.add_argument("--peer", action="append", default=[], metavar="NAME=COMMAND")
    arguments = parser.parse_args()
    print(common.machine(), end="\n\n")
    {"clients": clients, "crowd": crowd, "stalls": stalls}[arguments.part](arguments)
