"""The command's arguments."""

import argparse
from typing import Any, NoReturn

from jspec import __version__
from jspec.cli.terminal import printable


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"jspec: error: {printable(message)} (see {self.prog} --help)\n")


class _Command(_Parser):
    """Lets the optional PROMPT come after flags, which argparse alone doesn't."""

    _parsing = False

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        if self._parsing:
            return super().parse_known_args(args, namespace)
        self._parsing = True
        return self.parse_known_intermixed_args(args, namespace)


def make_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="jspec", description="Speculative decoding for JAX.")
    parser.add_argument("--version", action="version", version=f"jspec {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, parser_class=_Command)

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary)

    generate = command("generate", "Continue a prompt, or each prompt in a file.")
    _add_shared(generate, max_new_tokens=128)
    add = generate.add_argument
    add("prompt", metavar="PROMPT", nargs="?", help="read from standard input if left out")
    add("--output", metavar="FILE", help="append JSON Lines here; a second run resumes")
    add("--json", action="store_true", help="print each result as a line of JSON")
    add("--show-drafts", action="store_true", help="colour each token by who guessed it")
    add("--plain", action="store_true", help="decode without drafts")
    add("--k", type=int, help="draft a chain of this length with --draft")
    add("--scheduler", type=float, help="how k changes; 0 keeps it fixed")
    add("--alignment", type=float, default=1.0, help="below 1 keeps more drafts, and is lossy")
    add("--stop", action="append", default=[], metavar="TEXT", help="may be given several times")
    add("--no-tune", action="store_true", help="fix the tree's size")

    bench = command("bench", "Measure what each drafter gives on this machine.")
    _add_shared(bench, max_new_tokens=64)
    bench.set_defaults(batch_size=1)

    command("check", "Compare every GPU kernel with jnp on this device.")
    return parser


def _add_shared(parser: argparse.ArgumentParser, max_new_tokens: int) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a hub name, name@revision, or a folder")
    add("--draft", metavar="URI", help="a smaller model with the same tokenizer")
    add("--prompts", metavar="FILE", help="text lines, JSON Lines or a JSON array; - is stdin")
    add("--no-chat-template", action="store_true", help="give text to the model as it is")
    add("--max-new-tokens", type=int, default=max_new_tokens, metavar="N")
    add("--batch-size", type=int, metavar="N", help="the most prompts decoded together")
    add("--dtype", choices=["float32", "bfloat16", "float16"])
    add("--compute-dtype", choices=["float32", "bfloat16", "float16"])
    add("--seed", type=int, default=0)
    add("--temperature", type=float, help="greedy if left out")
    add("--top-k", type=int)
    add("--top-p", type=float)
    add("--min-p", type=float)
    add("--repetition-penalty", type=float)
    add("--presence-penalty", type=float)
    add("--frequency-penalty", type=float)
    add("--min-new-tokens", type=int)
