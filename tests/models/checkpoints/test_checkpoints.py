"""Real checkpoints against transformers' `generate`."""

import importlib.util
import os
import subprocess
import sys

import pytest

import jspec

pytestmark = pytest.mark.hub
PROMPTS = ["Hi", "def fibonacci(n):", "Paris is the capital of France, and Rome is the capital of"]


@pytest.mark.parametrize(
    ("target", "draft"),
    [
        ("openai-community/gpt2", "distilbert/distilgpt2"),
        ("HuggingFaceTB/SmolLM2-360M-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"),
    ],
)
def test_a_draft_changes_no_token(target, draft):
    """In a process without the suite's compiler settings, as users have it."""
    if not importlib.util.find_spec("torch"):
        pytest.skip("the reference needs PyTorch")
    suites = "XLA_FLAGS", "JAX_DISABLE_MOST_OPTIMIZATIONS"
    environment = {name: value for name, value in os.environ.items() if name not in suites}
    subprocess.run([sys.executable, __file__, target, draft], env=environment, check=True)


def compare(target, draft):
    import torch
    import transformers

    llm = jspec.LLM(target, draft_model_uri=draft, k=3, scheduler=0, dtype="float32")
    reference = transformers.AutoModelForCausalLM.from_pretrained(target, dtype=torch.float32)
    expected = []
    for prompt in PROMPTS:
        inputs = llm.tokenizer(prompt, return_tensors="pt")
        output = reference.generate(**inputs, max_new_tokens=16, do_sample=False)
        expected.append(output[0, inputs.input_ids.shape[1] :].tolist())
    results = llm.generate(PROMPTS, 16)
    assert [result.token_ids for result in results] == expected
    assert results[1].stats.tokens_per_step > 1.3

    plain = jspec.LLM(llm.model, tokenizer=llm.tokenizer, drafter=None)
    sampled = {"temperature": 0.8, "top_p": 0.95, "seed": 5}
    assert llm.complete(PROMPTS, 16, **sampled)[0] == plain.complete(PROMPTS[0], 16, **sampled)


def test_a_cached_revision_loads_offline():
    name = "distilbert/distilgpt2@main"
    jspec.LLM(name)
    code = f"import jspec; assert jspec.LLM({name!r}).model.vocab_size == 50257"
    subprocess.run(
        [sys.executable, "-c", code], env=os.environ | {"HF_HUB_OFFLINE": "1"}, check=True
    )


if __name__ == "__main__":
    compare(*sys.argv[1:])
