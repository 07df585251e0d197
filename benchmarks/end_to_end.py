"""Decoding speed on real checkpoints, beside transformers and llama.cpp.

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
from jspec.cpu import library
from jspec.text.tokenizer import load_tokenizer


class Cases:
    """Each method returns a case's prompts, and its modes with the baseline first."""

    def __init__(self, args):
        self.args, self.tokenizer = args, load_tokenizer(smol("135M"))
        self.prompts = common.prompt_ids(self.tokenizer, args.prompts)
        self.short_prompts = common.short(self.prompts)
        self.draft = jspec.models.load(smol("135M"), "float32")

    def _jspec(self, size, quantize=None, **shared):
        # Shared by the modes, with no wide copy.
        model = jspec.LLM(smol(size), quantize=quantize, drafter=None)._target
        return functools.partial(engines.jspec_mode, model, self.tokenizer, **shared)

    def transformers(self):
        """Its float32 gives the tokens that the others are held to, and bfloat16 is its default."""
        wide = engines.transformers_model(smol("1.7B"), "float32")
        target, draft = (engines.transformers_model(smol(n), "bfloat16") for n in ("1.7B", "135M"))
        peer = functools.partial(engines.transformers_mode, target)
        return self.prompts, {
            "transformers float32, plain": engines.transformers_mode(wide),
            "transformers bfloat16, plain": peer(),
            "transformers bfloat16, assisted": peer(assistant_model=draft),
            "transformers bfloat16, prompt lookup": peer(prompt_lookup_num_tokens=10),
            "jspec, 135M draft": self._jspec("1.7B")(draft_model_uri=self.draft),
        }

    def llama_cpp(self):
        from benchmarks import llama_cpp_peer as peer

        target = peer.Model(peer.convert(smol("1.7B"), "F16", self.args.gguf))
        draft = peer.Model(peer.convert(smol("135M"), "Q8_0", self.args.gguf))
        theirs, ours = functools.partial(peer.mode, target, self.draft.eos_ids), self._jspec("1.7B")
        return self.prompts, {
            "llama.cpp, plain": theirs(),
            "llama.cpp, 135M draft": theirs(draft, self.args.chain, self.args.confidence),
            "jspec, plain": ours(drafter=None),
            "jspec, free drafters": ours(quantize_draft=False),
            "jspec, drafting for itself": ours(drafter="self"),
            "jspec, 135M draft": ours(draft_model_uri=self.draft),
        }

    def int4(self):
        """Each side rounds the target in its own way, so their tokens differ."""
        from benchmarks import llama_cpp_peer as peer

        target = peer.Model(peer.in_q4_0(smol("1.7B"), self.args.gguf))
        draft = peer.Model(peer.convert(smol("135M"), "Q8_0", self.args.gguf))
        theirs = functools.partial(peer.mode, target, self.draft.eos_ids)
        ours = self._jspec("1.7B", quantize="int4")
        return self.prompts, {
            "jspec int4, plain": ours(drafter=None),
            "jspec int4, 135M draft": ours(draft_model_uri=self.draft),
            "llama.cpp Q4_0, plain": theirs(),
            "llama.cpp Q4_0, 135M draft": theirs(draft, self.args.chain, self.args.confidence),
        }

    def sampled(self):
        mode = self._jspec("1.7B", temperature=0.7)
        return self.prompts, {
            "jspec, plain": mode(drafter=None),
            "jspec, drafting for itself": mode(drafter="self"),
        }

    def another_tokenizer(self):
        tokenizer, model = load_tokenizer(common.OLMO), jspec.LLM(common.OLMO, drafter=None)._target
        mode = functools.partial(engines.jspec_mode, model, tokenizer)
        return common.short(common.prompt_ids(tokenizer, self.args.prompts)), {
            "jspec, free drafters": mode(quantize_draft=False),
            "jspec, plain": mode(drafter=None),
            "jspec, drafting for itself": mode(drafter="self"),
            "jspec, 135M draft": mode(draft_model_uri=self.draft, draft_tokenizer=self.tokenizer),
        }

    def alignment(self):
        mode = self._jspec("1.7B", draft_model_uri=self.draft, k=7, scheduler=0)
        modes = {f"alignment {a}": mode(alignment=a) for a in (1.0, 0.5, 0.1)}
        return self.short_prompts, modes


def run_case(name, args):
    path = args.results / f"{name}-{library.instruction_set() or 'jnp'}.jsonl"
    done = {record["prompt"] for record in common.load_records(path)}
    prompts, modes = getattr(Cases(args), name)()
    modes = {label: mode for label, mode in modes.items() if label not in args.without}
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
        common.append_record(
            path,
            {"prompt": index, "length": len(prompt), "machine": common.machine(), "runs": runs},
        )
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
    parser.add_argument("--without", nargs="*", default=[], help="modes to leave out, by label")
    parser.add_argument("--results", type=Path, default=Path("build/results"))
    parser.add_argument("--gguf", type=Path, default=Path("build/gguf"), help="for llama.cpp")
    parser.add_argument("--chain", type=int, default=12, help="llama.cpp's most drafts a step")
    parser.add_argument("--confidence", type=float, default=0.5, help="it stops drafting below")
    args = parser.parse_args()
    if unknown := set(args.cases) - set(names):
        parser.error(f"no such case: {min(unknown)}")
    for name in args.cases or names:
        run_case(name, args)
        gc.collect()


if __name__ == "__main__":
    main()
