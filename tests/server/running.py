"""A server on a real socket, in a thread of the test's own process."""

import contextlib
import json
import socket
import threading
import time
import urllib.error
import urllib.request

import openai
import uvicorn

from jspec.server import create_app

KEY = "secret"
TEMPLATE = (
    "{% if tools %}In <tool_call>: {{ tools | map(attribute='function.name') | join }}{% endif %}"
    "{% for m in messages %}<{{ m.role }}>{{ m.content.split('</think>')[-1] }}"
    "{% for c in m.tool_calls %}{{ c.function.name }}{{ c.function.arguments | tojson }}"
    "{% endfor %}{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% if enable_thinking %}<think>\n{% endif %}"
    "{% endif %}"
)
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Server:
    def __init__(self, port, key=None):
        self.port, self.url, self._key = port, f"http://127.0.0.1:{port}", key
        self.client = openai.OpenAI(
            base_url=f"{self.url}/v1",
            api_key=key or "none",
            max_retries=0,
            timeout=120,
            http_client=openai.DefaultHttpxClient(trust_env=False),
        )

    def send(self, path, body=None, key=...):
        """The status, and the answer as JSON if it is that."""
        key = self._key if key is ... else key
        data = body if isinstance(body, bytes | None) else json.dumps(body).encode()
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        try:
            response = _DIRECT.open(
                urllib.request.Request(self.url + path, data, headers), None, 120
            )
        except urllib.error.HTTPError as error:
            response = error
        with response:
            text, is_json = (
                response.read().decode(),
                "json" in str(response.headers["content-type"]),
            )
        return response.status, json.loads(text) if is_json else text

    def open(self, path, body, length=None):
        """A connection that has sent its request, and has read nothing."""
        connection, data = socket.socket(), json.dumps(body)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        connection.connect(("127.0.0.1", self.port))
        connection.sendall(
            f"POST {path} HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {self._key}\r\n"
            f"Content-Length: {length or len(data)}\r\n\r\n{data}".encode()
        )
        return connection


@contextlib.contextmanager
def running(llm, **settings):
    app = create_app(llm, **{"model_name": "tiny"} | settings)
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, timeout_graceful_shutdown=1))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield Server(
                listener.getsockname()[1],
                key if isinstance(key := settings.get("api_key"), str) else None,
            )
        finally:
            server.should_exit = True
            thread.join()


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)
