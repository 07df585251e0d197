"""`jspec serve`."""

import argparse
import asyncio
import ipaddress
import os
import socket
import sys
import warnings
from pathlib import Path

from jspec.cli.shared import load_llm
from jspec.llm import LLM
from jspec.server import create_app  # which says what to install, so it comes before uvicorn

import uvicorn  # isort: skip

_LAST_WORDS_SECONDS = 5  # for telling clients that their answers were cut short


def run(args: argparse.Namespace) -> int:
    api_key = os.environ.get("JSPEC_API_KEY") if args.api_key is None else args.api_key
    if api_key is not None and not api_key.strip():
        raise ValueError("the API key is empty")
    if args.allow_weight_updates and not Path(args.allow_weight_updates).expanduser().is_dir():
        raise ValueError(f"--allow-weight-updates: there is no folder {args.allow_weight_updates}")
    template_kwargs = dict(args.chat_template_kwargs or {})
    if args.chat_template:
        path = Path(args.chat_template).expanduser()
        template_kwargs["chat_template"] = path.read_text("utf-8-sig")
    # Bound first, so that a port in use is reported before the model has loaded.
    with _bound(args.host, args.port) as listener:
        address, port = listener.getsockname()[:2]
        if api_key is None and not ipaddress.ip_address(address).is_loopback:
            message = f"anyone who can reach {address} can use this server: give --api-key"
            warnings.warn(message, stacklevel=1)
        llm = load_llm(args, generation_config=args.generation_config)
        app = create_app(
            llm,
            model_name=args.served_model_name or args.model,
            api_key=api_key,
            max_model_len=args.max_model_len,
            max_queue=args.max_queue,
            logprobs=args.logprobs,
            chat_template_kwargs=template_kwargs,
            allow_weight_updates=args.allow_weight_updates,
        )
        if args.warmup:
            print("compiling", file=sys.stderr, flush=True)
            llm.warmup(llm._client.engine.worker.batch_size, args.warmup, logprobs=args.logprobs)
        config = uvicorn.Config(
            app,
            log_level="warning",
            timeout_keep_alive=75,  # longer than clients keep an idle connection, or they'd race
            timeout_graceful_shutdown=args.shutdown_timeout + _LAST_WORDS_SECONDS,
        )
        listener.listen(config.backlog)
        host = f"[{address}]" if listener.family == socket.AF_INET6 else address
        print(f"serving {args.model} at http://{host}:{port}/v1", file=sys.stderr, flush=True)
        _DrainingServer(config, llm, args.shutdown_timeout).run([listener])
    return 0


def _bound(host: str, port: int) -> socket.socket:
    """A socket that isn't listening yet, so early clients are refused rather than kept waiting."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(
            host or None, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE
        )[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except OSError as error:
        raise OSError(f"can't listen on {host}, port {port}: {error.strerror}") from None
    return listener


class _DrainingServer(uvicorn.Server):
    """Answers that outlast the grace period end with an error, not with a broken connection."""

    def __init__(self, config: uvicorn.Config, llm: LLM, grace_seconds: float) -> None:
        super().__init__(config)
        self._llm, self._grace_seconds = llm, grace_seconds

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        loop = asyncio.get_running_loop()
        loop.call_later(self._grace_seconds, loop.run_in_executor, None, self._llm.close)
        await super().shutdown(sockets)
