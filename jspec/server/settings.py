"""From a request's fields to the keywords of `LLM.submit`."""

from typing import Any

from jspec.sampling import SAMPLING_SETTINGS
from jspec.server.bodies import GenerationFields
from jspec.server.errors import ApiError
from jspec.server.served import ServedModel

_ESCAPES = str.maketrans({sign: f"\\{sign}" for sign in "\\.+*?()|[]{}^$#&~-"})
_LEAST_TOP_P = 1e-30  # keeps just the likeliest token, as OpenAI's 0 does


def settings_of(
    body: GenerationFields, served: ServedModel, is_chat: bool, has_grammar: bool
) -> dict[str, Any]:
    """All but the budget, the logprobs and the grammar, which differ between the two routes."""
    if body.min_tokens and body.stop:
        message = (
            "min_tokens holds back only end tokens, not stop strings: leave out one of the two"
        )
        raise ApiError(400, message, "min_tokens", "unsupported_parameter")
    if has_grammar and (body.min_tokens or body.ignore_eos):
        param = "min_tokens" if body.min_tokens else "ignore_eos"
        raise ApiError(400, f"a schema decides where an answer ends: leave out {param}", param)
    given = body.model_dump(include=set(SAMPLING_SETTINGS), exclude_none=True)
    sampling = served.sampling_defaults | given
    if sampling.get("top_k") == -1:
        sampling["top_k"] = 0
    if sampling.get("top_p") == 0:
        sampling["top_p"] = _LEAST_TOP_P
    if body.min_tokens is not None:
        sampling["min_new_tokens"] = body.min_tokens
    ends = () if body.ignore_eos else served.ends_of(is_chat)
    return sampling | {
        "n": body.n,
        "bad_words": body.bad_words,
        "allowed_token_ids": body.allowed_token_ids,
        "thinking_token_budget": None
        if body.thinking_token_budget < 0
        else body.thinking_token_budget,
        "seed": None if body.seed is None else body.seed % 2**64,
        "stop": body.stop,
        "eos_ids": [*ends, *body.stop_token_ids],
        "logit_bias": {int(token): bias for token, bias in body.logit_bias.items()},
        "logprobs": served.logprobs,
        "skip_special_tokens": body.skip_special_tokens,
        "generation_config": False,
        "cache_salt": body.cache_salt,
        "chat_template_kwargs": {"chat_template": served.template.source},  # for its thoughts
        "return_routed_experts": _returns_routes(body, served),
        "adapter": served.adapter_for(body),
    }


def _returns_routes(body: GenerationFields, served: ServedModel) -> bool:
    if body.return_routed_experts is None:
        return served.returns_routes and not body.stream
    if body.return_routed_experts and body.stream:
        raise ApiError(400, "routed experts can't be streamed: leave out one of the two", "stream")
    return body.return_routed_experts


def constraint_of(body: GenerationFields) -> dict[str, Any]:
    """One of `regex`, `json_schema` and `grammar`, or none."""
    wanted, structured = body.response_format, body.structured_outputs
    found: list[dict[str, Any]] = []
    if wanted.type != "text":
        schema = wanted.json_schema.definition if wanted.json_schema else {"type": "object"}
        found.append({"json_schema": schema})
    if structured.json_schema is not None:
        found.append({"json_schema": structured.json_schema})
    if structured.json_object:
        found.append({"json_schema": {"type": "object"}})
    if structured.grammar is not None:
        found.append({"grammar": structured.grammar})
    if structured.regex is not None:
        found.append({"regex": structured.regex})
    if structured.choice is not None:
        found.append({"regex": "|".join(map(_as_regex, structured.choice))})
    if len(found) > 1:
        message = "give only one of response_format and the kinds of structured_outputs"
        raise ApiError(400, message, "structured_outputs")
    return found[0] if found else {}


def _as_regex(text: str) -> str:
    """`re.escape` also escapes whitespace, which llguidance's dialect doesn't allow for all."""
    return text.translate(_ESCAPES)
