import json
import re
import shutil

import pytest

from jspec import LLM
from tests.server.running import KEY, TEMPLATE, running


@pytest.fixture(scope="session")
def chat_checkpoint(checkpoint, tmp_path_factory):
    """The tiny model, with room for tools in its context and its template."""
    folder = shutil.copytree(checkpoint, tmp_path_factory.mktemp("served") / "model")
    changes = {
        "config.json": {"max_position_embeddings": 1024},
        "tokenizer_config.json": {"chat_template": TEMPLATE},
    }
    for name, change in changes.items():
        (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | change))
    return folder


@pytest.fixture(scope="module")
def llm(chat_checkpoint):
    with LLM(chat_checkpoint, drafter=None, tune=False, batch_size=2) as llm:
        llm.generate(["a", "b"], 1, eos_ids=[])
        yield llm


@pytest.fixture(scope="module")
def server(llm):
    with running(llm, api_key=KEY, max_queue=8) as server:
        yield server


@pytest.fixture
def client(server):
    return server.client


@pytest.fixture
def say(llm, monkeypatch):
    """Puts words in the model's mouth."""

    def say(text):
        submit, pattern = type(llm).submit, re.escape(text).replace("\\\n", "\n")
        monkeypatch.setattr(llm, "submit", lambda *a, **k: submit(llm, *a, **k, regex=pattern))

    return say
