"""What the benchmarks share."""

import json
import platform
import re
from importlib import metadata
from pathlib import Path

import jax

from jspec.cli.files.prompt_file import read_prompts
from jspec.cpu import library

RESULTS = Path(__file__).parent / "results"
SHORT_TOKENS = 128
OLMO = "allenai/OLMo-2-0425-1B-Instruct"


def smol(size: str) -> str:
    return f"HuggingFaceTB/SmolLM2-{size}-Instruct"


def chat_ids(tokenizer, text: str) -> list[int]:
    messages = [{"role": "user", "content": text}]
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)


def prompt_ids(tokenizer, path: str) -> list[list[int]]:
    return [chat_ids(tokenizer, text) for text in read_prompts(path)]


def short(prompts: list[list[int]]) -> list[list[int]]:
    return [ids for ids in prompts if len(ids) < SHORT_TOKENS]


def machine() -> str:
    device = jax.devices()[0]
    name = _processor() if device.platform == "cpu" else device.device_kind
    name += f" with {library.instruction_set() or 'jnp'}" if device.platform == "cpu" else ""
    return f"{name}, JAX {jax.__version__}, transformers {metadata.version('transformers')}"


def _processor() -> str:
    """Virtual machines hide the model's name, but not its family."""
    if not (info := Path("/proc/cpuinfo")).exists():
        return platform.machine()
    fields = dict(re.findall(r"^(model name|cpu family)\s*: (.*)$", info.read_text(), re.M))
    return f"{fields.get('model name', platform.machine())} (family {fields.get('cpu family')})"


def load_records(path: Path) -> list[dict]:
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def append_record(path: Path, record: dict) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as file:
        file.write(json.dumps(record) + "\n")


def print_table(header: list[str], rows: list[list]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
    print()
