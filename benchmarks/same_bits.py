"""Counts the answers and logprobs of the 135M that depend on how a request is run, in bfloat16.

python -m benchmarks.same_bits GSM8K_TEST [--first 24] [--tokens 24]

It runs in jnp under an accelerator's `DevicePlan`, which is the nearest thing to one that a CPU
has. Only the operands' order and the cache's width are a CPU's, which is much quicker.
"""

import argparse
import dataclasses
import sys
from unittest import mock

import jspec
from benchmarks import common
from jspec._internal import _device
from jspec.cli.check.same_bits import compare_ways
from jspec.cli.files.prompt_file import read_prompts
from jspec.text.tokenizer import load_tokenizer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts")
    parser.add_argument("--first", type=int, default=24)
    parser.add_argument("--tokens", type=int, default=24)
    parser.add_argument("--pass-tokens", type=int, default=32, help="a CPU pays for all of them")
    args = parser.parse_args()
    print(common.machine(), end="\n\n")
    name, questions = common.smol("135M"), read_prompts(args.prompts, "question")[: args.first]
    tokenizer = load_tokenizer(name)
    prompts = [common.chat_ids(tokenizer, question) for question in questions]
    settings = {"backend": "jnp", "pass_tokens": args.pass_tokens, "kv_cache_bytes": 2**28}
    plan = dataclasses.replace(_device.ACCELERATOR, weights_left=True, wide_cache=True)
    with mock.patch.object(_device, "plan", lambda: plan):
        model = jspec.models.load(name, dtype="bfloat16")
        rows = []
        for row in compare_ways(model, prompts, args.tokens, batch_size=8, **settings):
            print(f"done: {row.way}", file=sys.stderr)
            rows.append(row)
    logprobs = f"logprobs of {len(prompts) * args.tokens}"
    common.print_table(["run", f"answers of {len(prompts)} that differ", logprobs], rows)


if __name__ == "__main__":
    main()
