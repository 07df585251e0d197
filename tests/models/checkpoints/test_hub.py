"""Loading from a stand-in for the hub, on loopback, through the real client."""

import hashlib
import http.server
import shutil
import threading
import time

import chex
import huggingface_hub
import pytest
from huggingface_hub import constants

from jspec import LLM
from jspec.models import CheckpointError, load
from jspec.text import chat
from jspec.text.tokenizer import load_tokenizer
from tests.models.checkpoints.test_loading import shard

NAME, OLD, NEW = "org/model", "a" * 40, "b" * 40
GATED = 401, "GatedRepo"


class Hub(http.server.BaseHTTPRequestHandler):
    """The server has `commits`, `branch`, and `failures` by file name, with "*" for all."""

    def do_HEAD(self):
        hub = self.server
        name, _, rest = self.path[1:].partition("/resolve/")
        revision, _, filename = rest.partition("/")
        commit = hub.branch if revision == "main" else revision
        hub.branch = hub.next_branch or hub.branch
        content = hub.commits.get(commit, {}).get(filename)
        failure = hub.failures.get(filename) or hub.failures.get("*")
        if isinstance(failure, tuple):
            status, code = failure
        elif name != NAME:
            status, code = 404, "RepoNotFound"
        elif commit not in hub.commits:
            status, code = 404, "RevisionNotFound"
        else:
            status, code = (404, "EntryNotFound") if content is None else (200, "")
        body = content if status == 200 else b""
        self.send_response(status)
        self.send_header("X-Error-Code", code)
        self.send_header("X-Repo-Commit", commit)
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return b"" if failure == "cut" else body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def hub(checkpoint, tmp_path, monkeypatch):
    with http.server.HTTPServer(("127.0.0.1", 0), Hub) as server:
        files = files_of(checkpoint) | {"generation_config.json": b'{"eos_token_id": [7, 8]}'}
        server.commits, server.branch, server.next_branch = {OLD: files}, OLD, None
        server.failures = {}
        address = f"http://127.0.0.1:{server.server_port}"
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(time, "sleep", lambda seconds: None)  # between the client's retries
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("filename", "failure", "cause"),
    [
        ("generation_config.json", (503, ""), "503"),
        ("generation_config.json", (429, ""), "429"),
        ("config.json", (500, ""), "500"),
        ("model.safetensors", (503, ""), "503"),
        ("model.safetensors", (403, ""), "403"),
        ("model.safetensors", "cut", "closed connection"),
        ("tokenizer_config.json", (503, ""), "503"),
        ("chat_template.jinja", (429, ""), "429"),
        ("adapter_config.json", (503, ""), "503"),
    ],
)
def test_a_file_that_could_not_be_fetched_is_not_taken_for_absent(filename, failure, cause, hub):
    hub.failures[filename] = failure
    with pytest.raises(CheckpointError, match=f"could not fetch {filename} .*{cause}"):
        LLM(NAME)
    hub.failures.clear()
    llm = LLM(NAME)
    assert llm.model.eos_ids == (7, 8) and llm.tokenizer.chat_template


@pytest.mark.parametrize(
    ("name", "failures", "message"),
    [
        (NAME, {"*": GATED}, "is gated"),
        (NAME + "@v2", {}, "no revision 'v2'"),
        ("org/other", {}, "model not found"),
        ("no such/model name", {}, "model not found"),
        (NAME, {"model.safetensors": (404, "")}, "never unpickles"),
    ],
)
def test_the_hubs_refusals_name_the_cause(name, failures, message, hub):
    hub.failures = failures
    with pytest.raises(CheckpointError, match=message):
        load(name)


def test_all_files_come_from_one_commit_while_the_branch_moves(hub):
    changes = {"generation_config.json": b'{"eos_token_id": 9}', "chat_template.jinja": b"new"}
    hub.commits[NEW], hub.next_branch = hub.commits[OLD] | changes, NEW
    first, second = LLM(NAME), LLM(NAME)
    assert first.model.eos_ids == (7, 8) and first.tokenizer.chat_template != "new"
    assert second.model.eos_ids == (9,) and second.tokenizer.chat_template == "new"


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("failure", [GATED, (503, "")])
def test_a_cached_model_in_shards_loads_without_the_hub(failure, hub, checkpoint, tmp_path):
    shard(shutil.copytree(checkpoint, tmp_path / "shards"))
    hub.commits[OLD] = files_of(tmp_path / "shards")
    online = LLM(NAME)
    hub.failures["*"] = failure
    chex.assert_trees_all_equal(LLM(NAME).model, online.model)


def cache_and_go_offline(monkeypatch, *filenames):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    for filename in filenames:
        huggingface_hub.hf_hub_download(NAME, filename)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)


def test_a_cache_that_another_tool_filled_stands_in_only_if_it_has_every_answer(hub, monkeypatch):
    cache_and_go_offline(monkeypatch, "config.json", "tokenizer.json")
    for filename in "generation_config.json", "model.safetensors", "tokenizer_config.json":
        cause = "could not fetch" if filename == "model.safetensors" else f"^{filename} of"
        with pytest.raises(CheckpointError, match=f"{cause} .* HF_HUB_OFFLINE is set"):
            LLM(NAME)
        cache_and_go_offline(monkeypatch, filename)
    assert LLM(NAME).model.eos_ids == (7, 8)


def test_a_tokenizer_with_no_template_loads_offline_and_refuses_chats(hub, monkeypatch):
    """Mirrors leave no note in the cache of a file that doesn't exist."""
    hub.commits[OLD] |= {"tokenizer_config.json": b"{}"}
    cache_and_go_offline(monkeypatch, "tokenizer.json", "tokenizer_config.json")
    tokenizer = load_tokenizer(NAME)
    with pytest.raises(ValueError, match="no chat template"):
        chat.render(tokenizer, [{"role": "user", "content": "Hi"}], {})


def test_a_template_for_tools_is_fetched_too(hub):
    templates = {
        "chat_template.jinja": b"plain",
        "additional_chat_templates/tool_use.jinja": b"tools",
    }
    hub.commits[OLD] |= templates
    assert load_tokenizer(NAME).chat_template == {"default": "plain", "tool_use": "tools"}


def test_the_listing_that_hf_download_keeps_shows_which_files_are_absent(hub, monkeypatch):
    trees = pytest.importorskip("huggingface_hub._tree_cache")
    del hub.commits[OLD]["generation_config.json"]
    cache_and_go_offline(monkeypatch, *hub.commits[OLD])
    listing = dict.fromkeys(hub.commits[OLD], trees.TreeCacheEntry(size=1, blob_id=OLD))
    trees.write_tree_cache(f"{constants.HF_HUB_CACHE}/models--org--model", OLD, listing)
    assert load(NAME).eos_ids == (256,)


def test_a_repository_with_two_answers_is_refused(hub, checkpoint, tmp_path):
    adapter = {"adapter_config.json": b'{"base_model_name_or_path": "org/base"}'}
    shard(shutil.copytree(checkpoint, tmp_path / "shards"))
    hub.commits[NEW] = hub.commits[OLD] | files_of(tmp_path / "shards")
    hub.commits[OLD] |= adapter
    with pytest.raises(CheckpointError, match="may include it already: give org/base as the model"):
        load(NAME, revision=OLD)
    with pytest.raises(CheckpointError, match="two sets of weights"):
        load(NAME, revision=NEW)


def test_a_failure_that_passes_does_not_leave_a_half_cached_model_unloadable(hub):
    class Once(dict):
        def get(self, name):
            return self.pop(name, None)

    huggingface_hub.hf_hub_download(NAME, "config.json")
    hub.failures = Once({"*": (503, "")})
    assert LLM(NAME).model.eos_ids == (7, 8) and not hub.failures
