"""jspec and transformers behind one timing interface: prompt ids in, a `Run` out."""

import dataclasses
import time

import jspec
from jspec.engine.request import power_of_two

NEW_TOKENS = 64
SHORTEST_CACHE = 512  # of one row, so shorter lengths share their programs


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


def jspec_mode(model, tokenizer, *, alignment=1.0, temperature=0.0, **settings):
    """A fresh `LLM` that reads every prompt whole. Its warm-up shows the drafters no text."""
    llm = jspec.LLM(model, tokenizer=tokenizer, prefix_bytes=0, **settings)
    warmed = set()

    def run(prompt) -> Run:
        length = max(power_of_two(len(prompt) + NEW_TOKENS), SHORTEST_CACHE)
        began = time.perf_counter()
        if alignment == 1 and length not in warmed:
            llm.warmup(temperature=temperature)
            warmed.add(length)
        warmed_at = time.perf_counter()
        sampling = {"alignment": alignment, "temperature": temperature, "seed": 0}
        result = llm.generate(prompt, NEW_TOKENS, **sampling)
        stats = result.stats
        total = time.perf_counter() - warmed_at - stats.compile_seconds
        return Run(
            ids=result.token_ids,
            first_token_seconds=stats.time_to_first_token,
            decode_tokens=stats.tokens,
            decode_seconds=total - stats.prefill_seconds,
            total_seconds=total,
            steps=stats.steps,
            compile_seconds=warmed_at - began + stats.compile_seconds,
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
