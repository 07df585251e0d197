"""One model, no draft and no settings, beside plain decoding.

python examples/demo.py [MODEL]
"""

import sys
import time

import jspec

CORRECTION = (
    "Correct the spelling mistakes in this text.\n\n"
    "The comittee met on Tuesday to discuss the new libary. Most members agreed that the old "
    "bilding is too small for the town, and that it's roof will need repairs before next winter. "
    "The treasurer said that the goverment would pay for half of the work, if the plans are "
    "recieved by the end of March. The other half must come from local busineses and from the sale "
    "of the old site. The next meeting will be held in the school hall, and evryone who lives in "
    "the town is welcome to attend."
)
QUESTION = "Explain in a few sentences why the sky is blue."


def timed(llm, text):
    began = time.perf_counter()
    result = llm.generate([{"role": "user", "content": text}], 160)
    return result, time.perf_counter() - began


print("Loading...", flush=True)
name = sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-360M-Instruct"
llm = jspec.LLM(name, dtype="float32")
plain = jspec.LLM(llm.model, tokenizer=llm.tokenizer, drafter=None)

# Otherwise jspec would answer at once with plain steps, and draft when its programs were ready.
print("Compiling...", flush=True)
began = time.perf_counter()
llm.warmup()
plain.warmup()
print(f"That took {time.perf_counter() - began:.1f} s. Programs are kept on disk for the next run.")

for title, text in [
    ("A correction, where drafts gain most", CORRECTION),
    ("A question, where they gain least", QUESTION),
]:
    print(f"\n# {title}\n\n> {text.splitlines()[-1]}\n", flush=True)
    runs = {"jspec": timed(llm, text), "plain decoding": timed(plain, text)}
    (drafted, _), (undrafted, _) = runs.values()
    print(drafted.text, end="\n\n")
    for label, (result, waited) in runs.items():
        speed = result.stats.tokens_per_second
        print(f"{label:<15} waited {waited:4.1f} s, decoded {speed:5.1f} tokens/s")
    print(f"the same tokens: {drafted.token_ids == undrafted.token_ids}")
