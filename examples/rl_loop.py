"""GRPO with LoRA and Optax. A small model learns to answer a sum with just the right number."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jspec

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS, PROMPTS, GROUP, NEW_TOKENS, CLIP = 20, 6, 6, 5, 0.2

model = jspec.models.load(NAME)
llm = jspec.LLM(model, tokenizer=NAME, batch_size=PROMPTS * GROUP, seed=0)
adapter = jspec.models.create_adapter(jax.random.key(0), model, rank=8)
optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(5e-4))
optimizer_state = optimizer.init(adapter)


@jax.jit
def update(adapter, optimizer_state, model, tokens, is_answer, sampled_logprobs, advantages):
    def loss(adapter):
        logprobs = jspec.models.with_adapter(model, adapter).logprobs(tokens)
        ratios = jnp.exp(jnp.where(is_answer, logprobs - sampled_logprobs, 0))
        gains = jnp.minimum(ratios * advantages, ratios.clip(1 - CLIP, 1 + CLIP) * advantages)
        return -gains.mean(where=is_answer)

    changes, optimizer_state = optimizer.update(jax.grad(loss)(adapter), optimizer_state)
    return optax.apply_updates(adapter, changes), optimizer_state


def as_batch(samples):
    """Tokens, which of them the policy wrote, and the sampler's logprobs of those."""
    shape = len(samples), max(len(one.prompt_token_ids) for one in samples) + NEW_TOKENS
    tokens, is_answer, logprobs = np.zeros(shape, int), np.zeros(shape, bool), np.zeros(shape)
    for row, one in enumerate(samples):
        start, end = len(one.prompt_token_ids), len(one.prompt_token_ids + one.token_ids)
        tokens[row, :end] = one.prompt_token_ids + one.token_ids
        is_answer[row, start:end], logprobs[row, start:end] = True, one.logprobs
    return tokens, is_answer, logprobs


for step, terms in enumerate(np.random.default_rng(0).integers(1, 10, (STEPS, PROMPTS, 2))):
    llm.set_adapter("policy", adapter)
    prompts = [f"Q: What is {a} + {b}?\nA:" for a, b in terms]
    groups = llm.generate(
        prompts, NEW_TOKENS, n=GROUP, temperature=1.0, stop="\n", adapter="policy", progress=False
    )
    answers = np.array([[one.text.strip() for one in group] for group in groups])
    rewards = (answers == terms.sum(1, keepdims=True).astype(str)).astype(float)
    print(f"step {step:2}: reward {rewards.mean():.2f}; {terms[0]} gave {answers[0].tolist()}")

    advantages = (rewards - rewards.mean(1, keepdims=True)) / (rewards.std(1, keepdims=True) + 1e-4)
    batch = as_batch([one for group in groups for one in group])
    adapter, optimizer_state = update(
        adapter, optimizer_state, model, *batch, advantages.reshape(-1, 1)
    )
