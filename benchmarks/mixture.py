"""A real mixture of experts: its tokens against transformers', and its speed against llama.cpp's.

python -m benchmarks.mixture PROMPTS {tokens,speed}
"""

import argparse
import itertools
import time
from pathlib import Path

import numpy as np

import jspec
from benchmarks import common, engines
from jspec.cli.files.prompt_file import read_prompts
from jspec.text.tokenizer import load_tokenizer

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
TOKENS, STREAMS = 64, 16


def ours(llm, prompts, temperature) -> tuple[float, list]:
    """The seconds of decoding, and the tokens. With several prompts, they are samples of one."""
    settings = {"temperature": temperature, "seed": 0, "eos_ids": [], "progress": False}
    began = time.perf_counter()
    results = llm.generate(prompts, TOKENS, **settings)
    seconds = time.perf_counter() - began - sum(one.stats.prefill_seconds for one in results)
    return seconds, [one.token_ids for one in results]


def theirs(model, prompt, outputs) -> tuple[float, list]:
    """Feeds it the same tokens, so that it reads the same experts. Its picks are greedy."""
    model.share(prompt[:-1], len(outputs))
    fed, began = np.array([[prompt[-1], *one[:-1]] for one in outputs]).T, time.perf_counter()
    picks = [
        model.step(tokens.tolist(), position).argmax(1)
        for position, tokens in enumerate(fed, len(prompt) - 1)
    ]
    return time.perf_counter() - began, np.transpose(picks).tolist()


def speed(args, prompts):
    from benchmarks import llama_cpp_peer as peer

    path = peer.convert(GRANITE, "F16", args.gguf)
    plain = jspec.LLM(GRANITE, drafter=None, batch_size=STREAMS)
    default = plain.sibling(batch_size=STREAMS, history_bytes=0)
    for llm in plain, default:
        llm.warmup()
    unused = itertools.cycle(prompts)
    for streams, temperature, turns in (1, 0.0, args.turns), (STREAMS, 0.7, args.turns // 3):
        peers = {f"llama.cpp, flash {on}": peer.Model(path, streams, on) for on in (False, True)}
        for prompt in itertools.islice(unused, turns):
            seconds = {}
            seconds["plain"], outputs = ours(plain, [prompt] * streams, temperature)
            seconds["default"], drafted = ours(default, [prompt] * streams, temperature)
            assert drafted == outputs
            for name, model in peers.items():
                seconds[name], picks = theirs(model, prompt, outputs)
            rates = {name: round(streams * TOKENS / taken, 1) for name, taken in seconds.items()}
            agreement = None if temperature else float(np.mean(np.equal(picks, outputs)))
            yield {"streams": streams, "tokens/s": rates, "llama.cpp agrees": agreement}


def tokens(args, prompts):
    """Every greedy token, its logprob and its route, against one pass of transformers'."""
    import torch

    with jspec.LLM(GRANITE) as llm:
        results = llm.generate(prompts[: args.turns], TOKENS, return_routed_experts=True)
    reference, routes = engines.transformers_model(GRANITE), []
    for layer in reference.model.layers:
        router = layer.block_sparse_moe.router
        router.register_forward_pre_hook(
            lambda module, inputs: routes.append((inputs[0] @ module.weight.T).topk(8).indices)
        )
    for result in results:
        routes.clear()
        with torch.inference_mode():
            text = torch.tensor([(result.prompt_token_ids + result.token_ids)[:-1]])
            logprobs = reference(text).logits[0, -len(result.token_ids) :].log_softmax(-1).numpy()
        chosen = np.sort(torch.stack(routes, 1).numpy()) == np.sort(result.routed_experts)
        yield {
            "same tokens": logprobs.argmax(1).tolist() == result.token_ids,
            "logprobs within": float(abs(logprobs.max(1) - result.logprobs).max()),
            "same routes": float(chosen.all(-1).mean()),
            "text": result.text,
        }


def main():
    parts = {"tokens": tokens, "speed": speed}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", help="a prompt file, such as Spec-Bench's questions")
    parser.add_argument("part", choices=parts)
    parser.add_argument("--turns", type=int, default=9, help="the prompts to take")
    parser.add_argument("--gguf", type=Path, default=Path("build/gguf"), help="for llama.cpp")
    parser.add_argument("--output", type=Path, default=Path("build/results/mixture.jsonl"))
    args = parser.parse_args()
    tokenizer = load_tokenizer(GRANITE)
    prompts = [common.chat_ids(tokenizer, text) for text in read_prompts(args.prompts)]
    for record in parts[args.part](args, [ids for ids in prompts if len(ids) < 200]):
        print(record, flush=True)
        common.append_record(args.output, {"machine": common.machine(), "part": args.part} | record)


if __name__ == "__main__":
    main()
