"""OpenVINO GenAI as a peer. It runs in an environment of its own, with this file as its script."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

NO_TELEMETRY = {"OPENVINO_TELEMETRY_OPTOUT": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}


def convert(name: str, weights: str, environment: Path, folder: Path) -> str:
    """Exports a checkpoint with weights in "fp16" or "int8"."""
    path = folder / f"{name.rpartition('/')[2]}-{weights}"
    if not (path / "openvino_detokenizer.xml").exists():  # which is written last
        command = [environment / "bin/optimum-cli", "export", "openvino", "--model", name]
        options = ["--task", "text-generation-with-past", "--weight-format", weights]
        subprocess.run([*command, *options, path], check=True, env=os.environ | NO_TELEMETRY)
    return str(path)


class Pipeline:
    """The keywords are those of `Served`."""

    def __init__(self, environment: Path, **settings) -> None:
        self._process = subprocess.Popen(
            [environment / "bin/python", "-I", __file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | NO_TELEMETRY,
        )
        self.version = self._ask(settings)

    def __call__(self, prompts: list[list[int]], budget: int, n: int, temperature: float) -> dict:
        return self._ask([prompts, budget, n, temperature])

    def close(self) -> None:
        self._process.communicate()

    def _ask(self, request):
        print(json.dumps(request), file=self._process.stdin, flush=True)
        if not (line := self._process.stdout.readline()):
            raise RuntimeError("OpenVINO's process has ended")
        return json.loads(line)


class Served:
    """
    Args:
        precision: of its arithmetic, "f32" or "bf16".
        kv_cache: its type: either of those, "f16" or "u8".
        paged: whether to batch continuously. If not, it is the stateful pipeline, for one stream.
        draft: a converted model, which computes at OpenVINO's defaults.
        drafting: for its `GenerationConfig`. With `max_ngram_size`, drafts come from the prompt.
    """

    def __init__(self, model, precision, kv_cache, paged=True, draft=None, drafting=None):
        import openvino_genai as genai

        self._drafting, self._paged = drafting or {}, paged
        properties = {"INFERENCE_PRECISION_HINT": precision, "KV_CACHE_PRECISION": kv_cache}
        properties["INFERENCE_NUM_THREADS"] = len(os.sched_getaffinity(0))
        if draft:
            threads = {"INFERENCE_NUM_THREADS": properties["INFERENCE_NUM_THREADS"]}
            properties["draft_model"] = genai.draft_model(draft, "CPU", **threads)
        if "max_ngram_size" in self._drafting:
            properties["prompt_lookup"] = True
        if paged:
            scheduler = genai.SchedulerConfig()
            scheduler.num_kv_blocks, scheduler.enable_prefix_caching = 128, not self._drafting
            self._pipeline = genai.ContinuousBatchingPipeline(model, scheduler, "CPU", properties)
        else:
            self._pipeline = genai.LLMPipeline(model, "CPU", ATTENTION_BACKEND="SDPA", **properties)

    def generate(self, prompts, budget, n, temperature) -> dict:
        import numpy as np
        import openvino
        import openvino_genai as genai

        settings = {"max_new_tokens": budget, **self._drafting}
        if temperature:
            settings |= {"do_sample": True, "temperature": temperature, "num_return_sequences": n}
        config = genai.GenerationConfig(**settings)
        inputs = [openvino.Tensor(np.array([prompt], np.int64)) for prompt in prompts]
        began, cpu_began = time.perf_counter(), time.process_time()
        if self._paged:
            results = self._pipeline.generate(inputs, [config] * len(inputs))
            ids = [own for result in results for own in result.m_generation_ids]
        else:
            results = [self._pipeline.generate(one, config) for one in inputs]
            ids = [own for result in results for own in result.tokens]
        return {
            "ids": ids,
            "seconds": time.perf_counter() - began,
            "cpu_seconds": time.process_time() - cpu_began,
            "first_token": results[0].perf_metrics.get_ttft().mean / 1000,
        }


def serve() -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # OpenVINO logs to standard output
    import openvino_genai

    requests = map(json.loads, sys.stdin)
    served = Served(**next(requests))
    print(json.dumps(openvino_genai.__version__), file=answers, flush=True)
    for request in requests:
        print(json.dumps(served.generate(*request)), file=answers, flush=True)


if __name__ == "__main__":
    serve()
