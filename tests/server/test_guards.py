"""Bad requests, keys, limits, and clients that misbehave."""

import concurrent.futures
import json
import socket
import threading

import pytest
from prometheus_client.parser import text_string_to_metric_families

from jspec import LLM
from jspec.server import chat as chat_route
from jspec.server import create_app, limits
from jspec.server.served import ServedModel
from tests.server.running import KEY, eventually, running

CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}
TEXT = {"prompt": "Hi", "max_tokens": 2}
TOOL = {"type": "function", "function": {"name": "f"}}
IMAGE = {"type": "image_url", "image_url": {"url": "file:///picture.png"}}


def with_schema(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        (b"{", 400, "not valid JSON"),
        (b"\xff\xfe", 400, "not valid JSON"),
        (b"[" * 9999, 400, "not valid JSON"),
        (b'{"prompt": "\\ud800"}', 400, "not valid JSON"),
        (b'{"prompt": "a", "temperature": NaN}', 400, "not valid JSON"),
        (b"[]", 400, "the body"),
        (b"{}", 400, "prompt: Field required"),
        (TEXT | {"model": "other"}, 404, "this server has 'tiny'"),
        (TEXT | {"prompt": ""}, 400, "empty"),
        (TEXT | {"prompt": []}, 400, "empty"),
        (TEXT | {"prompt": ["a", ""]}, 400, "empty"),
        (TEXT | {"prompt": [1, 260]}, 400, "from 0 to 259"),
        (TEXT | {"prompt": [[1, 2, 3], [256, 256, 3]]}, 400, "padding"),
        (TEXT | {"prompt": [1, -1]}, 400, "prompt.1"),
        (TEXT | {"prompt": "a" * 2_000_000}, 400, "too long"),
        (TEXT | {"max_tokens": "2"}, 400, "max_tokens"),
        (TEXT | {"temperature": -1}, 400, "temperature"),
        (TEXT | {"temperature": 1e300}, 400, "temperature"),
        (TEXT | {"repetition_penalty": 1e-40}, 400, "repetition_penalty"),
        (TEXT | {"repetition_penalty": 1e-37}, 400, "repetition_penalty"),
        (TEXT | {"cache_salt": ""}, 400, "cache_salt"),
        (TEXT | {"n": 10**9}, 400, "256"),
        (TEXT | {"n": 200, "prompt": ["a", "b"]}, 400, "256"),
        (TEXT | {"n": 9}, 400, "queue holds 8"),
        (TEXT | {"stop": ["a"] * 65}, 400, "64"),
        (TEXT | {"stop": "a" * 2000}, 400, "1024"),
        (TEXT | {"logprobs": 257}, 400, "256"),
        (TEXT | {"logit_bias": {"999": 1}}, 400, "logit_bias"),
        (TEXT | {"logit_bias": {"a": 1}}, 400, "logit_bias"),
        (TEXT | {"logit_bias": dict.fromkeys(range(1025), "x")}, 400, "more than 1024"),
        (TEXT | {"structured_outputs": {"choice": ["." * 10**6, "a"]}}, 400, "1,000,000"),
        (TEXT | {"structured_outputs": {"choice": ["a"] * 70_000}}, 400, "65536"),
        (TEXT | {"stop_token_ids": [999]}, 400, "260"),
        (TEXT | {"min_tokens": 3}, 400, "min_tokens"),
        (TEXT | {"min_tokens": 1, "stop": "a"}, 400, "stop strings"),
        (TEXT | {"ignore_eos": True} | with_schema({}), 400, "ignore_eos"),
        (TEXT | dict.fromkeys(map(str, range(999)), 1), 400, "too many fields"),
        (TEXT | {"prompt_logprobs": 1, "stream": True}, 400, "can't be streamed"),
        (TEXT | {"allowed_token_ids": [999]}, 400, "allowed_token_ids"),
        (TEXT | {"allowed_token_ids": []}, 400, "not empty"),
        (TEXT | {"bad_words": [""]}, 400, "bad_words"),
        (TEXT | {"logits_processors": ["mine"]}, 400, "logits_processors"),
        (TEXT | {"structured_outputs": {"grammar": "what"}}, 400, "neither Lark"),
        (TEXT | {"best_of": 2}, 400, "best_of"),
        (TEXT | {"suffix": "x"}, 400, "suffix"),
        (TEXT | {"typical_p": 0.5}, 400, "typical_p is not supported"),
        (TEXT | {"structured_outputs": {"regex": "("}}, 400, "regex"),
        (TEXT | {"structured_outputs": {"regex": "a"}} | with_schema({}), 400, "only one"),
        (CHAT | {"messages": []}, 400, "at least one"),
        (CHAT | {"messages": [{"role": "user"}]}, 400, "content"),
        (CHAT | {"messages": [{"role": "king", "content": ""}]}, 400, "messages.0.role"),
        (CHAT | {"messages": [{"role": "user", "content": [IMAGE]}]}, 400, "content.0"),
        (CHAT | {"chat_template": "{{ 1 }}"}, 400, "chat_template is not supported"),
        (CHAT | {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, 400, "can't set"),
        (CHAT | {"chat_template_kwargs": {"tokenizer_kwargs": {}}}, 400, "can't set"),
        (CHAT | {"reasoning_effort": "high"}, 400, "reasoning_effort"),
        (CHAT | {"top_logprobs": 2}, 400, "needs logprobs"),
        (CHAT | {"tool_choice": "required"}, 400, "not among tools"),
        (CHAT | {"tools": [TOOL, TOOL]}, 400, "same name"),
        (CHAT | {"response_format": {"type": "json_schema"}}, 400, "go together"),
        (CHAT | with_schema({"$ref": "#"}), 400, "back to itself"),
        (CHAT | with_schema({"type": "thing"}), 400, "can't be used"),
        (CHAT | with_schema({"enum": list(range(200_000))}), 400, "the limit is"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_is_refused_in_openais_shape(server, body, status, words):
    path = "/v1/chat/completions" if "messages" in str(body) else "/v1/completions"
    got, answer = server.send(path, body)
    assert (got, set(answer["error"])) == (status, {"message", "type", "param", "code"})
    assert words in answer["error"]["message"]


def test_a_schema_cannot_make_it_fetch_or_read(server, tmp_path):
    (path := tmp_path / "schema.json").write_text('{"type": "integer"}')
    with socket.create_server(("127.0.0.1", 0)) as listener:
        for address in f"http://127.0.0.1:{listener.getsockname()[1]}/a.json", path.as_uri():
            for route, body in ("completions", TEXT), ("chat/completions", CHAT):
                assert server.send(f"/v1/{route}", body | with_schema({"$ref": address}))[0] == 400
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
    as_a_name = {"structured_outputs": {"json": str(path)}}
    assert server.send("/v1/completions", TEXT | as_a_name)[0] == 400


def test_the_key_guards_every_route_but_health(server, llm):
    paths = {route.path for route in create_app(llm).routes} | {"/nowhere", "/v1/models/health"}
    for key in None, "wrong", KEY[:-1], "é":
        unguarded = {path for path in paths if server.send(path, key=key)[0] != 401}
        assert unguarded == {"/health"}
    assert server.send("/nowhere")[1]["error"]["code"] == "not_found"
    assert server.send("/v1/completions")[1]["error"]["code"] == "method_not_allowed"
    updating = "pause", "abort", "resume", "continue", "cache", "update", "lora"
    for path in paths - {"/is_paused"}:
        assert (server.send(path, b"")[0] == 403) == any(word in path for word in updating)
    with pytest.raises(ValueError, match="empty"):
        create_app(llm, api_key="")


def test_a_large_body_is_refused_before_it_is_read(server):
    with server.open("/v1/completions", TEXT, length=limits.MOST_BODY_BYTES + 1) as connection:
        assert b" 413 " in connection.recv(999)


@pytest.mark.parametrize("item", [b"1,", b"[],", b'{"a":1},'])
def test_a_body_with_millions_of_values_is_refused_before_it_is_parsed(server, item):
    unfinished = b'{"user": [' + item * (16_000_000 // len(item))
    assert server.send("/v1/completions", unfinished)[0] == 413


@pytest.mark.parametrize("name", ["temperature", "top_p", "min_p", "presence_penalty"])
def test_the_smallest_settings_give_an_answer(server, name):
    for value in 1e-30, 1e-40:
        assert server.send("/v1/completions", TEXT | {name: value})[0] == 200


def test_a_body_with_no_length_has_the_same_limit(server, monkeypatch):
    monkeypatch.setattr(limits, "MOST_BODY_BYTES", 100)
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        head = f"POST /tokenize HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {KEY}\r\n"
        connection.sendall(
            f"{head}Transfer-Encoding: chunked\r\n\r\n80\r\n{' ' * 128}\r\n".encode()
        )
        assert b" 413 " in connection.recv(999)


def test_a_full_queue_refuses_at_once_and_hanging_up_makes_room(server, llm):
    llm.pause()
    cancelled = llm.stats().cancelled
    asks = {"n": 3}, {"n": 4, "stream": True}, {"echo": True, "logprobs": 0}
    connections = [server.open("/v1/completions", TEXT | ask) for ask in asks]
    eventually(lambda: llm.stats().waiting == 9)  # one of them scores its prompt
    status, answer = server.send("/v1/completions", TEXT)
    assert (status, answer["error"]["type"]) == (429, "rate_limit_error")
    for connection in connections:
        connection.close()
    eventually(lambda: llm.stats().cancelled == cancelled + 9)
    llm.resume()
    assert server.send("/v1/completions", TEXT | {"n": 8})[0] == 200


def test_a_client_that_reads_nothing_holds_up_nobody(server, llm):
    finished = llm.stats().finished
    long = {"max_tokens": 400, "n": 8, "ignore_eos": True, "logprobs": 2, "stream": True}
    with server.open("/v1/completions", TEXT | long):
        eventually(lambda: llm.stats().finished == finished + 8)
        assert server.send("/v1/completions", TEXT)[0] == 200


def test_slow_grammars_hold_up_nobody(llm, monkeypatch):
    compiling, may_end, make = threading.Semaphore(0), threading.Event(), chat_route.answer_grammar

    def slow(*arguments, **settings):
        compiling.release()
        assert may_end.wait(120)
        return make(*arguments, **settings)

    monkeypatch.setattr(chat_route, "answer_grammar", slow)
    cancelled = llm.stats().cancelled
    with running(llm) as server:
        ask = CHAT | with_schema({"type": "string", "minLength": 900}) | {"max_tokens": 999}
        connections = [server.open("/v1/chat/completions", ask) for _ in range(40)]
        assert all(compiling.acquire(timeout=60) for _ in range(4))
        assert server.send("/v1/chat/completions", CHAT)[0] == 200
        for connection in connections:
            connection.close()
        assert server.send("/v1/chat/completions", CHAT)[0] == 200
        may_end.set()
        # Those that had begun are submitted after their clients have left, and mustn't run on.
        eventually(lambda: llm.stats().cancelled == cancelled + 4)


def test_large_prompts_hold_up_nobody(server, monkeypatch):
    encoding, may_end, encode = threading.Event(), threading.Event(), ServedModel.encode

    def slow_if_large(served, prompt, *arguments):
        if len(prompt) > 99:
            encoding.set()
            assert may_end.wait(120)
        return encode(served, prompt, *arguments)

    monkeypatch.setattr(ServedModel, "encode", slow_if_large)
    with concurrent.futures.ThreadPoolExecutor(5) as threads:
        large = TEXT | {"prompt": "a" * 300_000}
        answers = [threads.submit(server.send, "/v1/completions", large) for _ in range(5)]
        assert encoding.wait(60)
        assert [server.send("/v1/completions", TEXT)[0] for _ in range(3)] == [200] * 3
        assert not any(answer.done() for answer in answers)
        may_end.set()
    assert {answer.result()[0] for answer in answers} == {400}


def test_failures_have_a_status_until_a_stream_has_begun(chat_checkpoint):
    llm = LLM(chat_checkpoint, drafter=None, tune=False, batch_size=1, kv_cache_bytes=3 * 64 * 128)
    with llm, running(llm) as server:
        for stream in False, True:
            status, answer = server.send("/v1/completions", {"prompt": "a" * 300, "stream": stream})
            assert status == 400 and "KV cache" in answer["error"]["message"]
        endless = TEXT | {"max_tokens": 900, "ignore_eos": True, "stream": True}
        status, events = server.send("/v1/completions", endless)
        *_, error, end = (line.removeprefix("data: ") for line in events.strip().split("\n\n"))
        assert (status, end) == (200, "[DONE]") and "KV cache" in json.loads(error)["error"][
            "message"
        ]

        llm.pause()
        with concurrent.futures.ThreadPoolExecutor() as threads:
            waiting = threads.submit(server.send, "/v1/completions", TEXT)
            eventually(lambda: llm.stats().waiting)
            llm.close()
        assert waiting.result()[0] == 503


def test_metrics_have_acceptance_endings_and_every_first_token(checkpoint):
    with LLM(checkpoint, tune=False, batch_size=1) as llm, running(llm) as server:
        ask = {"prompt": "ab" * 9, "max_tokens": 60, "temperature": 0, "ignore_eos": True}
        server.send("/v1/completions", ask | {"stream": True})
        server.send("/v1/completions", ask | {"stop_token_ids": llm.complete(ask["prompt"], 1)})
        values = {}
        for family in text_string_to_metric_families(server.send("/metrics")[1]):
            for sample in family.samples:
                assert sample.labels.pop("model_name") == "tiny"
                values[sample.name.removeprefix("vllm:"), *sample.labels.values()] = sample.value
        stats = llm.stats()
    assert values["generation_tokens_total",] == 62 and sum(stats.accepted.values())
    assert values["time_to_first_token_seconds_count",] == 2
    endings = [values["request_success_total", one] for one in ("length", "stop", "abort")]
    assert endings == [2, 1, 0]
    for drafter, count in stats.accepted.items():
        assert values["spec_decode_num_accepted_tokens_total", drafter] == count
        assert values["spec_decode_num_draft_tokens_total", drafter] == stats.drafted[drafter]
    by_place = [n for key, n in values.items() if "per_pos" in key[0]]
    assert by_place[0] == values["spec_decode_num_accepted_tokens_per_pos_total", "0"]
    assert sum(by_place) == sum(stats.accepted.values()) and by_place == sorted(by_place)[::-1]
    assert by_place[0] <= values["spec_decode_num_drafts_total",] <= stats.steps
