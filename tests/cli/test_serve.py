"""`jspec serve`, as a process."""

import concurrent.futures
import os
import re
import signal
import socket
import subprocess
import sys

import pytest

from jspec.cli import main, serve
from tests.server.running import Server, eventually

ASK = {"prompt": "Hi", "max_tokens": 99, "ignore_eos": True}


def is_refused(port):
    with socket.socket() as connection:
        return connection.connect_ex(("127.0.0.1", port)) != 0


@pytest.mark.slow
@pytest.mark.many_cases
@pytest.mark.parametrize("is_paused", [True, False])
def test_sigterm_lets_running_answers_finish_for_a_while(checkpoint, is_paused):
    command = [sys.executable, "-m", "jspec", "serve", checkpoint, "--port", "0", "--plain"]
    command += [
        "--allow-weight-updates",
        checkpoint,
        "--shutdown-timeout",
        "1" if is_paused else "99",
    ]
    environment = os.environ | {"JSPEC_API_KEY": "secret"}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as process:
        try:
            port = int(re.search(r"http://127.0.0.1:(\d+)/v1", process.stderr.readline())[1])
            server = Server(port, "secret")
            assert server.send("/v1/models", key=None)[0] == 401
            server.send("/pause" if is_paused else "/resume", b"")
            with concurrent.futures.ThreadPoolExecutor() as threads:
                answer = threads.submit(server.send, "/v1/completions", ASK)
                busy = r"num_requests_(running|waiting)\S* 1"
                eventually(lambda: re.search(busy, server.send("/metrics")[1]))
                unfinished = server.open("/v1/completions", ASK, length=999) if is_paused else None
                server.send("/health")  # by then that request has been read too
                process.terminate()
                eventually(lambda: is_refused(port))
            status, body = answer.result()
            assert process.wait(60) == -signal.SIGTERM and not process.stderr.read()
        finally:
            process.kill()
    if is_paused:
        assert (status, body["error"]["message"]) == (503, "the server is shutting down")
        with unfinished:
            assert b" 503 " in unfinished.recv(999)
    else:
        assert (status, body["usage"]["completion_tokens"]) == (200, 99)


@pytest.mark.parametrize(
    ("flags", "starts"),
    [
        ([], True),
        (["--host", "0.0.0.0"], False),
        (["--host", ""], False),
        (["--host", "0.0.0.0", "--api-key", "k"], True),
        (["--host", "0.0.0.0", "--allow-no-api-key"], True),
    ],
)
def test_it_is_not_exposed_with_no_key_unless_that_is_meant(flags, starts, monkeypatch, capsys):
    def refuse(*_, **__):  # so that it never listens
        raise ValueError("no model")

    monkeypatch.setattr(serve, "load_llm", refuse)
    monkeypatch.delenv("JSPEC_API_KEY", raising=False)
    assert main(["serve", "model", "--port", "0", *flags]) == 2
    assert ("no model" if starts else "give --api-key") in capsys.readouterr().err


def test_a_port_in_use_is_reported_before_loading(capsys):
    with socket.create_server(("127.0.0.1", 0)) as other:
        assert main(["serve", "./no-model", "--port", str(other.getsockname()[1])]) == 2
    assert "can't listen on 127.0.0.1" in capsys.readouterr().err
