"""One model, no draft and no settings: the same text as plain decoding, sooner.

python examples/demo.py [MODEL]
"""

import sys

import jspec

TASK = """Rename `total` to `amount` in this function. Reply with only the code.

```python
def invoice_lines(items, tax_rate=0.2):
    lines = []
    total = 0
    for item in sorted(items, key=lambda item: item["name"]):
        price = item["unit_price"] * item["quantity"]
        lines.append(f"{item['name']:<20} {price:>10.2f}")
        total += price
    lines.append(f"{'To pay':<20} {total * (1 + tax_rate):>10.2f}")
    return lines
```"""
QUESTION = "Explain in a few sentences why the sky is blue."

print("Loading and compiling...", flush=True)
llm = jspec.LLM(
    sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-360M-Instruct", dtype="float32"
)
plain = jspec.LLM(llm.model, tokenizer=llm.tokenizer, drafter=None)

for title, text in [
    ("An edit, where drafts gain most", TASK),
    ("A question, where they gain least", QUESTION),
]:
    messages = [{"role": "user", "content": text}]
    slow, fast = plain.generate(messages, 160), llm.generate(messages, 160)
    before, after = slow.stats.tokens_per_second, fast.stats.tokens_per_second
    print(f"\n# {title}\n\n{fast.text}\n")
    print(f"plain decoding: {before:6.1f} tokens/s")
    print(f"jspec:          {after:6.1f} tokens/s, {after / before:.2f}x")
    print(f"the same tokens: {fast.token_ids == slow.token_ids}")
