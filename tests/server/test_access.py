"""Web pages, host names, and what one client can learn of another's prompts."""

import http.client
import json

import pytest

from jspec.server import create_app
from tests.server.running import running

ASK = {"prompt": "Hi", "max_tokens": 1}
PAGE = "https://chat.example"


@pytest.fixture(scope="module")
def plain(llm, tmp_path_factory):
    with running(llm, allow_weight_updates=tmp_path_factory.mktemp("weights")) as server:
        yield server


@pytest.fixture(scope="module")
def shared(llm):
    settings = {"allowed_origins": [PAGE + "/"], "allowed_hosts": ["llm.example"]}
    with running(llm, api_key=["ann", "bob"], report_cached_tokens=True, **settings) as server:
        yield server


def send(server, path="/v1/completions", method="POST", **headers):
    connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=120)
    named = {name.replace("_", "-"): value for name, value in headers.items()}
    connection.request(method, path, json.dumps(ASK), {"Content-Type": "text/plain"} | named)
    with connection.getresponse() as response:
        connection.close()
        return response


@pytest.mark.parametrize("path", ["/v1/completions", "/pause"])
@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": PAGE},
        {"Origin": "null"},
        {"Origin": "http://localhost:1"},
        {"Host": "page.example"},
        {"Host": "localhost.page.example:8000"},
        {"Host": "page.example", "Origin": "http://page.example"},
        {"Host": "["},
        {"Sec_Fetch_Site": "cross-site"},  # as when a page shows /flush_cache as a picture
    ],
)
def test_a_web_page_is_refused(plain, llm, path, headers):
    assert send(plain, path, **headers).status == 403
    assert not llm.stats().paused


@pytest.mark.parametrize("host", ["localhost", "LOCALHOST:8000", "127.0.0.1:9", "[::1]:8000"])
def test_a_local_client_needs_no_content_type(plain, host):
    assert send(plain, Host=host).status == 200
    assert send(plain, Host=host, Sec_Fetch_Site="none").status == 200
    assert send(plain, Host=host, Origin=f"http://{host}").status == 200


def test_listed_origins_and_hosts_are_served(shared, llm):
    asking = {"Access_Control_Request_Method": "POST", "Origin": PAGE}
    assert send(shared, method="OPTIONS", **asking).status == 200
    answer = send(shared, Origin=PAGE, Host="llm.example:443", Authorization="Bearer bob")
    assert (answer.status, answer.headers["access-control-allow-origin"]) == (200, PAGE)
    assert send(shared, Origin=PAGE).status == 401
    assert send(shared, Origin=PAGE + ".other", Authorization="Bearer bob").status == 403
    with pytest.raises(ValueError, match="an origin is like"):
        create_app(llm, allowed_origins=["chat.example"])


def test_prefix_hits_are_not_reported_unasked(plain, shared):
    assert "prompt_tokens_details" not in plain.send("/v1/completions", ASK)[1]["usage"]
    assert "prefix_cache" not in plain.send("/metrics")[1]
    assert "prefix_cache_hits" in shared.send("/metrics", key="ann")[1]


def test_a_prefix_is_shared_only_within_one_key_and_salt(shared):
    def cached(key, **fields):
        ask = {"prompt": "My PIN is 7305.", "max_tokens": 1, "echo": True, "logprobs": 0}
        usage = shared.send("/v1/completions", ask | fields, key)[1]["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    assert [cached("ann"), cached("ann")] == [0, 14]
    hits = shared.send("/metrics", key="ann")[1].partition("prefix_cache_hits_total{")[2][:30]
    assert cached("bob", cache_salt="[0, null]") == cached("bob") == 0
    assert hits in shared.send("/metrics", key="ann")[1]
    assert [cached("ann", cache_salt="x"), cached("ann", cache_salt="x")] == [0, 14]
