"""`jspec serve`."""

import argparse
import gc
import os
import socket
import sys
from pathlib import Path

from jspec.cli.files.prompt_file import read_text
from jspec.cli.shared import load_llm
from jspec.server import create_app
from jspec.server.access import checked_keys, is_loopback
from jspec.server.draining import DrainingServer


def run(args: argparse.Namespace) -> int:
    api_key = os.environ.get("JSPEC_API_KEY") if args.api_key is None else args.api_key
    if api_key is not None:
        checked_keys(api_key)
    if args.allow_weight_updates and not Path(args.allow_weight_updates).expanduser().is_dir():
        raise ValueError(f"--allow-weight-updates: there is no folder {args.allow_weight_updates}")
    template_kwargs = dict(args.chat_template_kwargs or {})
    if args.chat_template:
        template_kwargs["chat_template"] = read_text(args.chat_template)
    # Bound first, so that a port in use is reported before the model has loaded.
    with _bound(args.host, args.port) as listener:
        address, port = listener.getsockname()[:2]
        if api_key is None and not (is_loopback(address) or args.allow_no_api_key):
            raise ValueError(
                f"anyone who can reach {address} could use this server: give --api-key, or "
                "--allow-no-api-key if that is meant"
            )
        room = {"adapter_slots": args.adapter_slots, "adapter_rank": args.adapter_rank}
        llm = load_llm(args, generation_config=args.generation_config, seed=args.seed, **room)
        app = create_app(
            llm,
            model_name=args.served_model_name or args.model,
            api_key=api_key,
            max_model_len=args.max_model_len,
            max_queue=args.max_queue,
            logprobs=args.logprobs,
            chat_template_kwargs=template_kwargs,
            allow_weight_updates=args.allow_weight_updates,
            allowed_origins=args.allowed_origins or (),
            allowed_hosts=[args.host, *(args.allowed_hosts or ())],
            report_cached_tokens=args.report_cached_tokens,
            return_routed_experts=args.enable_return_routed_experts,
        )
        if args.warmup:
            print("compiling", file=sys.stderr, flush=True)
            llm.warmup(length=args.warmup, logprobs=args.logprobs)
        gc.collect()
        gc.freeze()  # or each full collection would walk JAX's and the model's objects, and stall
        server = DrainingServer(app, llm, args.shutdown_timeout)
        listener.listen(server.config.backlog)
        host = f"[{address}]" if listener.family == socket.AF_INET6 else address
        print(f"serving {args.model} at http://{host}:{port}/v1", file=sys.stderr, flush=True)
        server.run([listener])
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
