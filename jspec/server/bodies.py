"""The bodies of requests. A field that is not named here is refused, so none is ever ignored."""

import itertools
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import BaseModel, ConfigDict, Field

from jspec._internal._types import Json, JsonObject
from jspec.grammar.limits import check_size
from jspec.server import limits

TokenId = Annotated[int, Field(ge=0, lt=2**31)]
TokenIds = Annotated[list[TokenId], Field(fail_fast=True)]
Count = Annotated[int, Field(ge=0, lt=2**31)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
TopLogprobs = Annotated[int, Field(ge=0, le=limits.MOST_TOP_LOGPROBS)]
StopString = Annotated[str, Field(min_length=1, max_length=limits.MOST_STOP_CHARACTERS)]
Biases = dict[
    Annotated[str, Field(pattern="^[0-9]{1,9}$")], Annotated[float, Field(ge=-100, le=100)]
]
Unused = Annotated[Any, Field(exclude=True)]

_MOST_FIELDS = 128


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _tidied(cls, given: Json) -> Json:
        """Clients send null for a field that they leave to the server, and 16.0 for 16."""
        if not isinstance(given, dict):
            return given
        if len(given) > _MOST_FIELDS:  # Pydantic would describe each unknown one, slowly
            raise ValueError("it has too many fields")
        return {
            name: int(value)
            if isinstance(value, float) and value.is_integer() and value < 2**63
            else value
            for name, value in given.items()
            if value is not None and (name, value) != ("stop", "")
        }


class ForModel(Body):
    model: str | None = None


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False
    include_obfuscation: Unused = None


class JsonSchema(Body):
    name: str | None = None
    description: str | None = None
    definition: JsonObject = Field(default={}, alias="schema")
    strict: bool = True  # it is enforced either way


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    @pydantic.model_validator(mode="after")
    def _has_its_schema(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError('the field json_schema and the type "json_schema" go together')
        return self


class StructuredOutputs(Body):
    json_schema: JsonObject | pydantic.Json[JsonObject] | None = Field(default=None, alias="json")
    json_object: bool = False
    regex: str | None = None
    grammar: str | None = None
    choice: list[str] | None = Field(
        default=None, min_length=1, max_length=limits.MOST_ALTERNATIVES, fail_fast=True
    )
    disable_additional_properties: Literal[False] = False
    disable_any_whitespace: Unused = None  # which is never allowed
    disable_fallback: Unused = None

    @pydantic.field_validator("choice")
    @classmethod
    def _fits_a_regex(cls, choice: list[str]) -> list[str]:
        check_size("choice", "".join(choice))
        return choice


class SamplingFields(ForModel):
    """What completions, chats and responses have in common."""

    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    stop: StopString | Annotated[list[StopString], Field(max_length=limits.MOST_STOPS)] = []
    temperature: float | None = Field(None, ge=0)
    top_p: float | None = Field(None, ge=0, le=1)
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    logit_bias: Biases = {}
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    # vLLM's
    top_k: int | None = Field(None, ge=-1, lt=2**31)
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, gt=0)
    min_tokens: Count | None = None
    stop_token_ids: TokenIds = Field([], max_length=limits.MOST_STOPS)
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    structured_outputs: StructuredOutputs = StructuredOutputs()
    bad_words: list[StopString] = Field([], max_length=limits.MOST_BAD_WORDS)
    allowed_token_ids: TokenIds | None = Field(None, max_length=limits.MOST_LISTED_TOKENS)
    thinking_token_budget: int = Field(-1, ge=-1, lt=2**31)  # -1 is none
    truncate_prompt_tokens: int | None = Field(None, ge=-1)  # -1 is what the answer leaves room for
    truncation_side: Literal["left", "right"] = "left"
    request_id: str | None = Field(None, min_length=1, max_length=256)
    cache_salt: str | None = Field(None, min_length=1, max_length=limits.MOST_SALT_CHARACTERS)

    # Clients send these with the value at which they do nothing.
    best_of: Literal[1] = 1
    use_beam_search: Literal[False] = False
    detokenize: Literal[True] = True
    watermarking: Literal[False] = False
    return_prompt_text: Literal[False] = False
    return_token_offsets: Literal[False] = False
    return_hidden_states: Literal[False] = False
    no_stop_trim: Literal[False] = False
    logits_processors: list[Json] = Field([], max_length=0)
    vllm_xargs: JsonObject = Field({}, max_length=0)
    kv_transfer_params: JsonObject = Field({}, max_length=0)

    # These can't change an answer.
    user: Unused = None
    metadata: Unused = None
    priority: Unused = None
    prompt_cache_key: Unused = None
    prompt_cache_options: Unused = None
    prompt_cache_retention: Unused = None
    safety_identifier: Unused = None
    service_tier: Unused = None
    store: Unused = None
    session_id: Unused = None
    length_penalty: Unused = None  # of a beam search
    early_stopping: Unused = None  # likewise
    spaces_between_special_tokens: Unused = None  # which a fast tokenizer never adds
    mm_processor_kwargs: Unused = None  # for pictures, which are refused
    media_io_kwargs: Unused = None
    return_mm_kwargs: Unused = None

    @pydantic.field_validator("logit_bias", mode="before")
    @classmethod
    def _has_few_biases(cls, biases: Json) -> Json:
        """Pydantic would count them only after it has checked each."""
        if isinstance(biases, dict) and len(biases) > limits.MOST_BIASES:
            raise ValueError(f"it has more than {limits.MOST_BIASES} tokens")
        return biases


class GenerationFields(SamplingFields):
    """What completions and chats have in common."""

    max_tokens: Count | None = None
    n: int = Field(1, ge=1, le=limits.MOST_CHOICES)
    response_format: ResponseFormat = ResponseFormat(type="text")
    echo: bool = False

    # vLLM's
    prompt_logprobs: TopLogprobs | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    routed_experts_prompt_start: Count = 0

    # SGLang's
    return_routed_experts: bool | None = None

    @property
    def choices(self) -> int:
        return self.n


class CompletionBody(GenerationFields):
    prompt: (
        str
        | TokenIds
        | Annotated[list[str], Field(max_length=limits.MOST_CHOICES)]
        | Annotated[list[TokenIds], Field(max_length=limits.MOST_CHOICES)]
    )
    max_tokens: Count | None = 16
    logprobs: TopLogprobs | None = None
    add_special_tokens: bool = True
    suffix: Literal[""] = ""

    @property
    def prompts(self) -> list[Any]:
        given: Json = self.prompt
        is_one = isinstance(given, str) or not given or isinstance(given[0], int)
        return [given] if is_one else given

    @property
    def choices(self) -> int:
        return self.n * len(self.prompts)


class TextPart(Body):
    type: Literal["text"]
    text: str
    cache_control: Unused = None
    prompt_cache_breakpoint: Unused = None


class ThinkingPart(Body):
    """Mistral's form of a thought."""

    type: Literal["thinking"]
    thinking: str | Annotated[list[TextPart], Field(fail_fast=True)]
    closed: Unused = None
    signature: Unused = None


Part = Annotated[TextPart | ThinkingPart, Field(discriminator="type")]


class FunctionCall(Body):
    name: str
    arguments: JsonObject | str = ""  # which may have been cut off
    parsed_arguments: Unused = None  # which OpenAI's client adds


class ToolCall(Body):
    id: str | None = None
    type: Literal["function"] = "function"
    function: FunctionCall
    index: Unused = None  # left over from a stream


class Message(Body):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Annotated[list[Part], Field(fail_fast=True)] | None = None
    name: str | None = None
    tool_calls: list[ToolCall] = Field(default=[], fail_fast=True)
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None

    # Clients send earlier answers back with these.
    annotations: list[Json] = Field(default=[], max_length=0, exclude=True)
    parsed: Unused = None
    provider_specific_fields: Unused = None
    cache_control: Unused = None

    @property
    def parts_on_lines(self) -> list[TextPart | ThinkingPart]:
        """Its parts, with a line break between two texts, as in vLLM."""
        if not isinstance(self.content, list):
            return [TextPart(type="text", text=self.content or "")]
        parts = self.content[:1]
        for earlier, part in itertools.pairwise(self.content):
            if earlier.type == part.type == "text":
                parts.append(TextPart(type="text", text="\n"))
            parts.append(part)
        return parts

    @property
    def text(self) -> str:
        return "".join(part.text for part in self.parts_on_lines if isinstance(part, TextPart))


class Function(Body):
    name: str = Field(pattern=r"^[A-Za-z0-9_.:/-]{1,128}$")
    description: str | None = None
    parameters: JsonObject | None = None
    returns: JsonObject | None = Field(None, alias="return")  # as transformers writes a tool
    strict: bool = False


class Tool(Body):
    type: Literal["function"] = "function"
    function: Function
    cache_control: Unused = None


class FunctionName(Body):
    name: str


class NamedTool(Body):
    type: Literal["function"]
    function: FunctionName


class ChatFields(ForModel):
    """All that goes into the chat template."""

    messages: list[Message] = Field([], max_length=limits.MOST_MESSAGES, fail_fast=True)
    tools: list[Tool] = Field([], max_length=limits.MOST_TOOLS)
    documents: list[dict[str, str]] = Field([], fail_fast=True)
    reasoning_effort: str | None = None
    chat_template_kwargs: JsonObject = {}
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False


class ChatBody(GenerationFields, ChatFields):
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    tool_choice: NamedTool | Literal["none", "auto", "required"] = "auto"
    parallel_tool_calls: bool = True
    include_reasoning: bool = True
    add_special_tokens: bool = False
    prediction: Unused = None  # only a hint for speed
    verbosity: Literal["medium"] = "medium"
    separate_reasoning: Literal[True] = True
    stream_reasoning: Literal[True] = True
    modalities: list[Literal["text"]] = Field(["text"], max_length=1)
    echo: Literal[False] = False


class TokenizeBody(ChatFields):
    prompt: str | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool = False


class DetokenizeBody(ForModel):
    tokens: TokenIds = Field(max_length=limits.MOST_LISTED_TOKENS)


class UpdateBody(Body):
    """SGLang's."""

    model_path: str
    weight_version: Count | Annotated[str, Field(pattern="^[0-9]{1,18}$")] | None = None
    flush_cache: bool = True
    abort_all_requests: bool = False
    load_format: Literal["auto", "safetensors"] = "auto"
    is_async: Literal[False] = False
    keep_pause: Literal[False] = False
    token_step: Unused = None
    torch_empty_cache: Unused = None
    recapture_cuda_graph: Unused = None


class UnloadAdapterBody(Body):
    lora_name: str = Field(min_length=1, max_length=256)


class LoadAdapterBody(UnloadAdapterBody):
    lora_path: str
    load_inplace: bool = False  # whether it may replace one of that name
