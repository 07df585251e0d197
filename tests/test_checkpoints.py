"""Real checkpoints against transformers' `generate`."""

import os
import subprocess
import sys

import pytest

import jspec

pytestmark = [pytest.mark.hub, pytest.mark.usefixtures("optimized")]
PROMPTS = ["Hi", "def fibonacci(n):", "Paris is the capital of France, and Rome is the capital of"]


@pytest.mark.parametrize(
    ("target", "draft"),
    [
        ("openai-community/gpt2", "distilbert/distilgpt2"),
        ("HuggingFaceTB/SmolLM2-360M-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"),
    ],
)
def test_a_draft_changes_no_token(target, draft):
    torch = pytest.importorskip("torch")
    transformers = pytest.importorskip("transformers")
    llm = jspec.LLM(target, draft_model_uri=draft, k=3, scheduler=0, dtype="float32")
    reference = transformers.AutoModelForCausalLM.from_pretrained(target, dtype=torch.float32)
    expected = []
    for prompt in PROMPTS:
        inputs = llm.tokenizer(prompt, return_tensors="pt")
        output = reference.generate(**inputs, max_new_tokens=16, do_sample=False)
        expected.append(output[0, inputs.input_ids.shape[1] :].tolist())
    assert llm.complete(PROMPTS, 16) == expected
    alone = llm.generate(PROMPTS[1], 16)
    assert alone.token_ids == expected[1] and alone.stats.tokens_per_step > 1.3

    plain = jspec.LLM(llm.model, tokenizer=llm.tokenizer, drafter=None)
    sampled = {"temperature": 0.8, "top_p": 0.95, "seed": 5}
    assert llm.complete(PROMPTS[1], 16, **sampled) == plain.complete(PROMPTS[1], 16, **sampled)


def test_a_cached_revision_loads_offline():
    name = "distilbert/distilgpt2@main"
    jspec.LLM(name)
    code = f"import jspec; assert jspec.LLM({name!r}).model.vocab_size == 50257"
    subprocess.run(
        [sys.executable, "-c", code], env=os.environ | {"HF_HUB_OFFLINE": "1"}, check=True
    )
