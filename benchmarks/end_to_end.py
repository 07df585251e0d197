"""Decoding speed on real checkpoints, in float32, beside transformers and llama.cpp.

    python -m benchmarks.end_to_end PROMPTS [CASE ...]

Each case is one paired run: its modes take turns on each prompt. Results are saved after each
prompt, and a second run continues where the first stopped. `benchmarks.report` prints them.
"""

import argparse
import dataclasses
import functools
import gc
import zlib
from pathlib import Path

import jax
import numpy as np

import jspec
from benchmarks import common, engines
from benchmarks.common import smol
from jspec.text.tokenizer import load_tokenizer

EDIT = '''Rename the variable `total` to `amount` in this function. Reply with only the code.

```python
def invoice_summary(items, tax_rate=0.2, discount=None):
    """Return the lines of an invoice, ending with the sum to pay."""
    lines = []
    total = 0
    for item in sorted(items, key=lambda item: item["name"]):
        price = item["unit_price"] * item["quantity"]
        if discount is not None and item["quantity"] >= discount["minimum"]:
            price *= 1 - discount["rate"]
        lines.append(f"{item['name']:<20} {price:>10.2f}")
        total += price
    lines.append(f"{'To pay':<20} {total * (1 + tax_rate):>10.2f}")
    return lines
```'''


class Cases:
    """Each method returns a case's modes, the baseline first, and its prompts."""

    def __init__(self, args):
        self.args, self.tokenizer = args, load_tokenizer(smol("135M"))
        self.prompts = common.prompt_ids(self.tokenizer, args.prompts)
        self.short_prompts = common.short(self.prompts)
        self.draft = jspec.models.load(smol("135M"), "float32")

    def _jspec(self, size, **shared):
        model = jspec.models.load(smol(size), "float32")
        return functools.partial(engines.jspec_mode, model, self.tokenizer, **shared)

    def transformers(self):
        mode = self._jspec("1.7B")
        target, draft = map(engines.transformers_model, (smol("1.7B"), smol("135M")))
        peer = functools.partial(engines.transformers_mode, target)
        return self.prompts, {
            "jspec, plain": mode(drafter=None),
            "jspec, no draft model": mode(),
            "jspec, 135M draft": mode(draft_model_uri=self.draft),
            "transformers, plain": peer(),
            "transformers, assisted": peer(assistant_model=draft),
            "transformers, prompt lookup": peer(prompt_lookup_num_tokens=10),
        }

    def prefill(self):
        peer = engines.transformers_mode(engines.transformers_model(smol("1.7B")))
        return self.prompts, {
            "jspec, plain": self._jspec("1.7B")(drafter=None, new_tokens=2),
            "transformers, plain": functools.partial(peer, new_tokens=2),
        }

    def sampled(self):
        mode = self._jspec("1.7B", call={"temperature": 0.7})
        return self.prompts, {
            "jspec, plain": mode(drafter=None),
            "jspec, 135M draft": mode(draft_model_uri=self.draft),
        }

    def edit(self):
        mode = self._jspec("1.7B", new_tokens=192)
        prompts = [common.chat_ids(self.tokenizer, EDIT)]
        return prompts, {"jspec, plain": mode(drafter=None), "jspec, no draft model": mode()}

    def useless(self):
        mode, rng = self._jspec("360M"), np.random.default_rng(0)
        shuffled = jax.tree.map(
            lambda w: jax.device_put(rng.permutation(np.asarray(w))), self.draft
        )
        return self.prompts, {
            "jspec, plain": mode(drafter=None),
            "jspec, useless draft": mode(drafter=jspec.drafters.DraftModel(shuffled, k=4)),
        }

    def batch(self):
        return [(self.prompts * 32)[:32]], self._batch_modes()

    def rollouts(self):
        return self.short_prompts, self._batch_modes(call={"n": 32, "temperature": 0.7})

    def _batch_modes(self, **shared):
        mode = self._jspec("360M", batch_size=32, **shared)
        return {
            "jspec, plain": mode(drafter=None),
            "jspec, no draft model": mode(),
            "jspec, 135M draft": mode(draft_model_uri=self.draft),
        }

    def llama_cpp(self):
        from benchmarks import llama_cpp_peer as peer

        modes = {}
        for dtype in ("float32", "float16"):
            paths = (peer.convert(smol(size), dtype, self.args.gguf) for size in ("1.7B", "135M"))
            target, draft = map(peer.Model, paths)
            modes[f"llama.cpp {dtype}, plain"] = peer.mode(target, self.draft.eos_ids)
            modes[f"llama.cpp {dtype}, 135M draft"] = peer.mode(
                target, self.draft.eos_ids, draft, self.args.chain, self.args.confidence
            )
        modes["jspec, 135M draft"] = self._jspec("1.7B")(draft_model_uri=self.draft)
        return self.prompts, modes

    def alignment(self):
        mode = self._jspec("1.7B", draft_model_uri=self.draft, k=7, scheduler=0)
        modes = {f"alignment {a}": mode(call={"alignment": a}) for a in (1.0, 0.5, 0.1)}
        return self.short_prompts, modes


def run_case(name, args):
    path = args.results / f"{name}.jsonl"
    done = {record["prompt"] for record in common.load_records(path)}
    prompts, modes = getattr(Cases(args), name)()
    for index, prompt in enumerate(prompts):
        if index in done:
            continue
        runs = {label: dataclasses.asdict(mode(prompt)) for label, mode in modes.items()}
        for run in runs.values():
            ids = run.pop("ids")
            run |= {key: round(value, 3) for key, value in run.items()}
            run |= {"tokens": len(ids), "checksum": zlib.crc32(repr(ids).encode())}
            if name == "alignment":
                run["agreement"] = round(agreement(modes["alignment 1.0"], prompt, ids), 3)
        common.append_record(path, {"prompt": index, "machine": common.machine(), "runs": runs})
        print(f"{name}: {index + 1} of {len(prompts)}", flush=True)


def agreement(mode, prompt, ids) -> float:
    """The share of `ids` that are the target's own choice after the text before them."""
    text = np.pad(prompt + ids, (0, 192 - len(prompt + ids)))
    choices = best_tokens(mode.llm.model, text[None])[0, len(prompt) - 1 :][: len(ids)]
    return float(np.mean(choices == np.array(ids)))


@jax.jit
def best_tokens(model, tokens):
    return model(tokens).argmax(-1)


def main():
    names = [name for name in vars(Cases) if not name.startswith("_")]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", help="a prompt file, such as Spec-Bench's questions")
    parser.add_argument("cases", nargs="*", help=f"of {', '.join(names)}; all by default")
    parser.add_argument("--results", type=Path, default=Path("build/results"))
    parser.add_argument("--gguf", type=Path, default=Path("build/gguf"), help="for llama.cpp")
    parser.add_argument("--chain", type=int, default=7, help="llama.cpp's most drafts a step")
    parser.add_argument("--confidence", type=float, default=0.4, help="it stops drafting below")
    args = parser.parse_args()
    if unknown := set(args.cases) - set(names):
        parser.error(f"no such case: {min(unknown)}")
    for name in args.cases or names:
        run_case(name, args)
        gc.collect()


if __name__ == "__main__":
    main()
