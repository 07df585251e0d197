"""The command's arguments."""

import argparse
import json
import re
from pathlib import Path
from typing import Any, NoReturn

from jspec import __version__
from jspec._internal._types import JsonObject
from jspec.cli.terminal import printable
from jspec.text.spellings import SYNONYMS

USUAL_NEW_TOKENS = 128  # of `generate`
_DTYPES = ("float32", "bfloat16", "float16")


class _ArgumentParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        words = re.split("[ =]", message)
        for names in SYNONYMS.items():
            theirs, ours = (f"--{name.replace('_', '-')}" for name in names)
            if theirs in words:
                message += f"; for {theirs}, use {ours}"
        self.exit(2, f"jspec: error: {printable(message)} (see {self.prog} --help)\n")


class _Command(_ArgumentParser):
    """Lets the optional PROMPT come after flags, which argparse alone doesn't."""

    _parsing = False

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        if self._parsing:
            return super().parse_known_args(args, namespace)
        self._parsing = True
        return self.parse_known_intermixed_args(args, namespace)


def make_parser() -> argparse.ArgumentParser:
    parser = _ArgumentParser(prog="jspec", description="Speculative decoding for JAX.")
    parser.add_argument("--version", action="version", version=f"jspec {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, parser_class=_Command)

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary)

    generate = command("generate", "Continue a prompt, or each prompt in a file.")
    _add_shared(generate, max_new_tokens=USUAL_NEW_TOKENS, batch_size=None, without_file="PROMPT")
    generate.set_defaults(max_new_tokens=None)  # only a stated one can clash with a record's
    add = generate.add_argument
    add("prompt", metavar="PROMPT", nargs="?", help="the text (default: standard input)")
    add(
        "--output",
        metavar="FILE",
        help="append JSON Lines here; a second run resumes; - is standard output (default: print)",
    )
    add("--json", action="store_true", help="print each result as a line of JSON (default: text)")
    add(
        "--show-drafts",
        action="store_true",
        help="colour each token by who guessed it (default: off)",
    )
    add(
        "--draft-trees",
        action="store_const",
        const=True,
        help="also give each step's tree, with its rejected drafts, as text or in JSON "
        "(default: off)",
    )
    add("--n", type=int, help="samples of each prompt (default: one)")
    add(
        "--shard",
        type=_shard,
        metavar="I/N",
        help="run only part I of N of --prompts, counting from 0 (default: all of it)",
    )
    _add_engine(generate)
    add(
        "--alignment",
        type=float,
        default=1.0,
        help="below 1 keeps more drafts, and is lossy (default: %(default)s)",
    )
    add(
        "--stop",
        action="append",
        default=[],
        metavar="TEXT",
        help="end the text before this; may be given several times (default: none)",
    )
    add(
        "--logprobs",
        choices=("raw", "tempered", "processed"),
        help="in JSON: the model's own, after temperature, or as sampled from (default: raw)",
    )
    add(
        "--top-logprobs",
        type=int,
        metavar="N",
        help="in JSON, also give the N likeliest tokens at each place (default: 0)",
    )
    add(
        "--keep-special-tokens",
        dest="skip_special_tokens",
        action="store_const",
        const=False,
        help="show them in the text, such as the end of a thought (default: left out)",
    )
    add = generate.add_mutually_exclusive_group().add_argument
    add(
        "--prefer-record-settings",
        action="store_true",
        help="let a record's own settings override the flags (default: a clash is refused)",
    )
    add(
        "--ignore-record-settings",
        action="store_true",
        help="leave out the records' own settings (default: their max_tokens and the like apply)",
    )

    _add_serving(command("serve", "Serve a model over OpenAI's protocol."))

    bench = command("bench", "Measure what each drafter gives on this machine.")
    _add_shared(bench, max_new_tokens=64, batch_size=1, without_file="three built-in prompts")
    bench.add_argument(
        "--repeats", type=int, default=3, metavar="N", help="of each run (default: %(default)s)"
    )

    train = command("train", "Make a draft head for a model, from its own answers to some prompts.")
    _add_model_and_prompts(train, max_new_tokens=256, batch_size=64, without_file=None)
    add = train.add_argument
    add("--output", metavar="FOLDER", required=True, help="for the head; a second run resumes")
    add("--minutes", type=float, default=30, metavar="N", help="in all (default: %(default)s)")
    kinds = "eagle3", "dspark", "selector"
    add("--kind", choices=kinds, default="eagle3", help="(default: %(default)s)")
    add("--seed", type=int, help="for the answers and the head (default: a fresh one)")

    check = command("check", "Try the kernels, and the promise of the same bits, on this device.")
    check.add_argument("model", nargs="?", help="to try the promise with, in place of a random one")
    return parser


def _add_shared(parser: argparse.ArgumentParser, **defaults: Any) -> None:
    _add_model_and_prompts(parser, **defaults)
    _add_quantize(parser)
    _add_draft(parser)
    _add_sampling(parser)


def _add_serving(parser: argparse.ArgumentParser) -> None:
    _add_model(parser, batch_size=None)
    _add_quantize(parser)
    _add_draft(parser)
    _add_engine(parser)
    add = parser.add_argument_group("serving").add_argument
    add("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    add("--port", type=_port, default=8000, help="0 takes any free one (default: %(default)s)")
    add(
        "--api-key",
        action="append",
        metavar="KEY",
        help="needed on every route but /health; may be given several times; clients with "
        "different keys share no cached text (default: JSPEC_API_KEY, or none)",
    )
    add(
        "--allow-no-api-key",
        action="store_true",
        help="start with no key on an address that other machines can reach (default: refuse)",
    )
    add(
        "--allowed-origin",
        action="append",
        dest="allowed_origins",
        metavar="ORIGIN",
        help="a web origin whose pages may call the server; may be given several times "
        "(default: none)",
    )
    add(
        "--allowed-host",
        action="append",
        dest="allowed_hosts",
        metavar="NAME",
        help="a further Host to answer to on loopback, as behind a proxy; may be given several "
        "times (default: none)",
    )
    add(
        "--report-cached-tokens",
        action="store_true",
        help="say in usage how many prompt tokens hit the prefix cache (default: off)",
    )
    add(
        "--enable-return-routed-experts",
        action="store_true",
        help="give a mixture's routed experts with every whole answer (default: only if asked)",
    )
    add(
        "--seed",
        type=int,
        help="makes a series of requests that have no seed repeat (default: fresh noise)",
    )
    add("--served-model-name", metavar="NAME", help="what clients call it (default: MODEL)")
    add(
        "--max-model-len",
        type=int,
        metavar="N",
        help="the most tokens in a prompt and its answer (default: the model's context)",
    )
    add(
        "--max-queue",
        type=int,
        default=1024,
        metavar="N",
        help="the most samples that run or wait; more get a 429 (default: %(default)s)",
    )
    add(
        "--adapter-slots",
        type=int,
        default=0,
        metavar="N",
        help="keep room for this many adapters, so that loading one compiles nothing "
        "(default: %(default)s)",
    )
    add(
        "--adapter-rank",
        type=int,
        default=16,
        metavar="R",
        help="the highest rank that fits that room (default: %(default)s)",
    )
    add(
        "--warmup",
        type=int,
        nargs="?",
        const=256,
        metavar="N",
        help="compile before listening. N makes no difference (default: at the first request)",
    )
    add("--chat-template", metavar="FILE", help="in Jinja (default: the model's own)")
    add(
        "--chat-template-kwargs",
        type=_json_object,
        metavar="JSON",
        help="for requests that don't set them (default: none)",
    )
    add(
        "--generation-config",
        action="store_true",
        help="take the settings that a request leaves out from the model's file (default: off)",
    )
    add(
        "--logprobs",
        choices=("raw", "tempered", "processed"),
        default="raw",
        help="the model's own, after temperature, or as sampled from (default: %(default)s)",
    )
    add(
        "--allow-weight-updates",
        metavar="FOLDER",
        help="let clients pause, resume, and load weights from inside this folder (default: off)",
    )
    add(
        "--shutdown-timeout",
        type=int,
        default=25,
        metavar="SECONDS",
        help="how long running answers may go on after SIGTERM (default: %(default)s)",
    )


def _add_engine(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--plain", action="store_true", help="decode without drafts (default: off)")
    add("--k", type=int, help="draft a chain of this length with --draft (default: a tuned tree)")
    add("--scheduler", type=float, help="how k changes; 0 keeps it fixed (default: 2 with --k)")
    add("--no-tune", action="store_true", help="fix the tree's size (default: it follows speed)")
    add(
        "--kv-cache-bytes",
        type=int,
        metavar="N",
        help="the most memory for the KV cache (default: 80 to 85%% of what the device has free)",
    )


def _add_quantize(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--quantize",
        choices=("int4", "int8", "fp8"),
        help="round MODEL's weights while loading, which changes what it says (default: no)",
    )


def _add_draft(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--draft",
        metavar="URI",
        help="a draft head, a smaller model of any family, or self for a 4-bit copy of "
        "MODEL (default: none)",
    )
    parser.add_argument(
        "--quantize-draft",
        choices=("int4", "int8", "off"),
        help="round the draft model on a CPU (default: where that is faster and changes no token)",
    )


def _add_model_and_prompts(
    parser: argparse.ArgumentParser,
    max_new_tokens: int,
    batch_size: int | None,
    without_file: str | None,
) -> None:
    _add_model(parser, batch_size)
    add = parser.add_argument
    add(
        "--prompts",
        metavar="FILE",
        required=without_file is None,
        help="text lines, JSON Lines, a JSON array, CSV, TSV or Parquet; - is standard input"
        + (f" (default: {without_file})" if without_file else ""),
    )
    add(
        "--field",
        metavar="NAME",
        help="the key or column of --prompts (default: prompt; in JSON also messages or turns)",
    )
    add(
        "--no-chat-template",
        action="store_true",
        help="give text to the model as it is (default: as a user's message to a chat model)",
    )
    add(
        "--chat-template-kwargs",
        type=_json_object,
        metavar="JSON",
        help="""for the chat template, such as '{"enable_thinking": false}' (default: none)""",
    )
    add(
        "--max-new-tokens",
        type=int,
        default=max_new_tokens,
        metavar="N",
        help=f"the most tokens to add to a prompt (default: {max_new_tokens})",
    )


def _add_model(parser: argparse.ArgumentParser, batch_size: int | None) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a hub name, name@revision, or a folder")
    add("--adapter", metavar="URI", help="a PEFT LoRA adapter to merge into MODEL (default: none)")
    add(
        "--batch-size",
        type=int,
        default=batch_size,
        metavar="N",
        help=f"the most prompts decoded together (default: {batch_size or '8 on a CPU, else 64'})",
    )
    add(
        "--dtype",
        choices=_DTYPES,
        help="the type of the weights (default: float32 on a CPU, else the checkpoint's)",
    )
    add(
        "--compute-dtype",
        choices=_DTYPES,
        help="the type of activations and the cache (default: that of the weights)",
    )


def _add_sampling(parser: argparse.ArgumentParser) -> None:
    # Flags that are left out stay None, and so out of the fingerprints of results.
    add = parser.add_argument_group("sampling").add_argument
    add("--seed", type=int, help="the same seed gives the same text (default: a fresh one)")
    add(
        "--generation-config",
        action="store_const",
        const=True,
        help="take the settings that are left out from the model's own file (default: off)",
    )
    add("--temperature", type=float, help="higher is more varied (default: 0, which is greedy)")
    add("--top-k", type=int, help="sample from this many of the likeliest tokens (default: 0, all)")
    add(
        "--top-p",
        type=float,
        help="sample from the likeliest tokens that hold this much probability (default: 1)",
    )
    add(
        "--min-p",
        type=float,
        help="drop tokens less likely than this share of the likeliest (default: 0)",
    )
    add(
        "--repetition-penalty",
        type=float,
        help="above 1 discourages tokens of the prompt and the output (default: 1)",
    )
    add(
        "--presence-penalty",
        type=float,
        help="taken from the logit of a token that is in the output (default: 0)",
    )
    add(
        "--frequency-penalty",
        type=float,
        help="taken from a token's logit for each time it is in the output (default: 0)",
    )
    add("--min-new-tokens", type=int, help="forbid end-of-text before this many (default: 0)")
    add(
        "--logit-bias",
        type=_biases,
        metavar="JSON",
        help="""added to the logits of these token ids, such as '{"42": -100}' (default: none)""",
    )
    add("--regex", metavar="PATTERN", help="the whole answer must match this (default: any text)")
    add(
        "--json-schema",
        type=_schema,
        metavar="SCHEMA",
        help="answer in JSON that follows this schema, or the one in this file (default: any text)",
    )


def _port(text: str) -> int:
    if not (text.isdecimal() and int(text) < 2**16):
        raise argparse.ArgumentTypeError(f"must be from 0 to 65535, got {text!r:.40}")
    return int(text)


def _shard(text: str) -> tuple[int, int]:
    match = re.fullmatch("([0-9]{1,9})/([0-9]{1,9})", text.strip())
    if not match or int(match[1]) >= int(match[2]):
        raise argparse.ArgumentTypeError(f"must be I/N with I from 0 to N - 1, got {text!r:.40}")
    return int(match[1]), int(match[2])


def _biases(text: str) -> dict[int, float]:
    try:
        return {int(token): bias for token, bias in _json_object(text).items()}
    except ValueError:
        raise argparse.ArgumentTypeError("its keys must be token ids") from None


def _schema(text: str) -> JsonObject:
    if text.lstrip().startswith("{"):
        return _json_object(text)
    try:
        return _json_object(Path(text).expanduser().read_bytes())
    except OSError as error:
        raise argparse.ArgumentTypeError(f"can't read {text}: {error.strerror}") from None


def _json_object(text: str | bytes) -> JsonObject:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise argparse.ArgumentTypeError(f"not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError("must be a JSON object")
    return value
