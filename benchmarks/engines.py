"""jspec and transformers behind one timing interface: prompt ids in, a `Run` out."""

import dataclasses
import time

import jspec

NEW_TOKENS = 64


@dataclasses.dataclass
class Run:
    ids: list
    first_token_seconds: float
    decode_tokens: int  # the tokens made in decode_seconds
    decode_seconds: float
    total_seconds: float
    steps: int
    compile_seconds: float = 0.0


class Stopwatch:
    """Times a peer, whose first emission can't be told from its prefill and so counts with it."""

    def __init__(self):
        self.began, self.emissions = time.perf_counter(), []

    def emit(self, ids):
        self.emissions.append((time.perf_counter() - self.began, list(ids)))

    def run(self) -> Run:
        (first, first_ids), last = self.emissions[0], self.emissions[-1][0]
        ids = [token for _, emitted in self.emissions for token in emitted]
        return Run(ids, first, len(ids) - len(first_ids), last - first, last, len(self.emissions))


def jspec_mode(model, tokenizer, *, new_tokens=NEW_TOKENS, call=None, **settings):
    """A fresh `LLM`. Its warm-up only compiles: no drafter or tuner learns anything from it."""
    llm, call = jspec.LLM(model, tokenizer=tokenizer, **settings), call or {}
    warmed = set()

    def run(prompt) -> Run:
        prompts = prompt if isinstance(prompt[0], list) else [prompt]
        began, rows = time.perf_counter(), len(prompts) * call.get("n", 1)
        if rows not in warmed and "alignment" not in call:
            llm.warmup(rows, max(map(len, prompts)) + new_tokens)
            warmed.add(rows)
        warmed_at = time.perf_counter()
        results = llm.generate(prompts, new_tokens, progress=False, **call)
        if "n" in call:
            results = [sample for samples in results for sample in samples]
        stats = [result.stats for result in results]
        compiling = max(one.compile_seconds for one in stats)
        total = time.perf_counter() - warmed_at - compiling
        return Run(
            ids=[token for result in results for token in result.token_ids],
            first_token_seconds=stats[0].time_to_first_token,
            decode_tokens=sum(one.tokens for one in stats),
            decode_seconds=total - sum(one.prefill_seconds for one in stats),
            total_seconds=total,
            steps=sum(one.steps for one in stats),
            compile_seconds=warmed_at - began + compiling,
        )

    run.llm = llm
    return run


def transformers_model(name: str, dtype: str = "float32"):
    import torch
    import transformers

    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=getattr(torch, dtype))


def in_batches(model, tokenizer, prompts, budget: int, size: int, stop: str) -> list[list[int]]:
    """transformers' outputs, from batches of prompts of like length."""
    outputs, by_length = {}, sorted(range(len(prompts)), key=lambda index: len(prompts[index]))
    for batch in (by_length[start : start + size] for start in range(0, len(prompts), size)):
        rows = {"input_ids": [prompts[index] for index in batch]}
        inputs = tokenizer.pad(rows, padding_side="left", return_tensors="pt")
        ends = {"max_new_tokens": budget, "stop_strings": stop, "tokenizer": tokenizer}
        ids = model.generate(**inputs, **ends, do_sample=False)[:, inputs.input_ids.shape[1] :]
        outputs |= dict(zip(batch, ids.tolist(), strict=True))
    return [outputs[index] for index in range(len(prompts))]


def transformers_mode(model, **settings):
    import torch

    class Streamer:
        def __init__(self):
            self.stopwatch, self.seen_prompt = Stopwatch(), False

        def put(self, ids):
            if self.seen_prompt:
                self.stopwatch.emit(ids.flatten().tolist())
            self.seen_prompt = True

        def end(self):
            pass

    def run(prompt, new_tokens=NEW_TOKENS) -> Run:
        ids, streamer = torch.tensor([prompt]), Streamer()
        with torch.inference_mode():
            model.generate(
                ids,
                attention_mask=torch.ones_like(ids),
                max_new_tokens=new_tokens,
                do_sample=False,
                streamer=streamer,
                **settings,
            )
        return streamer.stopwatch.run()

    run([100, 200, 100], new_tokens=2)  # pages the weights in
    return run
