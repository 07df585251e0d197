"""Pausing and aborting, by vLLM's routes and by SGLang's."""

import concurrent.futures

import pytest

from tests.server.running import eventually, running

ASK = {"prompt": "Hi", "max_tokens": 900, "ignore_eos": True, "return_token_ids": True, "seed": 0}


@pytest.fixture(scope="module")
def server(llm, tmp_path_factory):
    with running(llm, allow_weight_updates=tmp_path_factory.mktemp("weights")) as server:
        yield server


@pytest.fixture
def ask(server, llm):
    """Returns a future of the choice or the response, once its request has reached the engine."""

    def choice(route, body):
        answer = server.send(route, body)[1]
        return answer.get("choices", [answer])[0]

    def ask(route="/v1/completions", body=ASK, **changes):
        before = llm.stats()
        answer = threads.submit(choice, route, body | changes)
        eventually(
            lambda: llm.stats().running + llm.stats().waiting > before.running + before.waiting
        )
        return answer

    with concurrent.futures.ThreadPoolExecutor() as threads:
        yield ask
        llm.resume()


@pytest.mark.parametrize("route", ["/pause?mode=abort", "/pause_generation"])
def test_an_abort_gives_the_tokens_so_far(server, llm, ask, route):
    before, answer = llm.stats().generated_tokens, ask()
    eventually(lambda: llm.stats().generated_tokens > before)
    assert server.send(route, b"")[1]["paused"] and server.send("/is_paused")[1]["is_paused"]
    ids = answer.result()["token_ids"]
    assert answer.result()["finish_reason"] == "abort" and 0 < len(ids) < 900
    assert server.send("/continue_generation", {})[1]["status"] == "ok"
    assert server.send("/is_paused") == (200, {"is_paused": False})
    assert ids == llm.complete("Hi", len(ids), temperature=1.0, seed=0, eos_ids=[])


def test_waiting_lets_answers_end_and_holds_new_ones(server, llm, ask):
    finished, answer = llm.stats().finished, ask()
    assert server.send("/pause?mode=wait&clear_cache=True", b"")[1]["status"] == "paused"
    assert llm.stats().finished == finished + 1 and answer.result()["finish_reason"] == "length"
    later = ask(max_tokens=2)
    assert server.send("/pause?mode=wait", b"")[0] == 200  # which must not wait for that one
    assert server.send("/flush_cache")[1]["paused"] and not later.done()
    assert server.send("/resume", b"")[1]["status"] == "resumed"
    assert later.result()["token_ids"] == answer.result()["token_ids"][:2]


def test_requests_are_aborted_by_their_ids(server, ask):
    assert server.send("/pause_generation", {"mode": "retract"})[0] == 200
    mine, other = ask(request_id="mine"), ask(max_tokens=2)
    assert server.send("/abort_requests", {"request_ids": ["mine", "gone"]})[1]["aborted"] == 1
    assert (mine.result()["finish_reason"], mine.result()["token_ids"]) == ("abort", [])
    response = ask("/v1/responses", {"input": "Hi", "request_id": "own"})
    assert server.send("/abort_requests", {"request_ids": ["resp_own"]})[1]["aborted"] == 1
    assert (response.result()["id"], response.result()["status"]) == ("resp_own", "cancelled")
    server.send("/resume", b"")
    assert other.result()["finish_reason"] == "length"
    cleared = server.send("/reset_prefix_cache", b"")[1]
    assert cleared["success"] and not cleared["paused"]
    assert server.send("/pause?mode=soon", b"")[0] == 400
