"""`/v1/responses`, through the official client."""

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from jspec.server.responses.body import ResponseBody
from tests.server.test_tools import TOOLS, UP, WAIT, Move

FUNCTIONS = [{"type": "function", **tool["function"]} for tool in TOOLS]
ASK = {"model": "tiny", "input": "Hi", "max_output_tokens": 300}
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


def said(response):
    return [
        (item.type, item.name, item.arguments)
        if item.type == "function_call"
        else (item.type, item.content[0].text)
        for item in response.output
    ]


def events_of(server, ask):
    """Each is checked against the client's own types."""
    status, text = server.send("/v1/responses", ask | {"stream": True})
    lines = [event.splitlines() for event in text.strip().split("\n\n")]
    events = [EVENT.validate_json(data.removeprefix("data: ")) for _, data in lines]
    assert status == 200 and [f"event: {one.type}" for one in events] == [x for x, _ in lines]
    assert [one.sequence_number for one in events] == list(range(len(events)))
    return events


def test_a_thought_text_and_calls_whole_and_streamed(server, client, say):
    say(text := f"<think>\nHm.\n</think>\n\nI will.\n{UP}\n{WAIT}")
    ask = ASK | {"tools": FUNCTIONS}
    whole = Response.model_validate(server.send("/v1/responses", ask)[1])
    calls = [("function_call", "move", '{"direction": "up"}'), ("function_call", "wait", "{}")]
    assert said(whole) == [("reasoning", "Hm."), ("message", "I will."), *calls]
    assert (whole.status, whole.usage.output_tokens) == ("completed", len(text) + 1)
    assert whole.usage.output_tokens_details.reasoning_tokens == len(">\nHm.\n</think>")

    with client.responses.stream(**ask) as stream:
        so_far = {one.output_index: one.snapshot for one in stream if hasattr(one, "snapshot")}
        streamed = stream.get_final_response()
    assert said(streamed) == said(whole) and streamed.usage == whole.usage
    assert so_far == {1: "I will.", 2: calls[0][2], 3: "{}"}
    done = [one.item for one in events_of(server, ask) if one.type == "response.output_item.done"]
    assert [item.type for item in done] == [item.type for item in whole.output]


def test_an_answer_that_is_cut_short_is_incomplete(server, say):
    say(UP)
    last = events_of(server, ASK | {"tools": FUNCTIONS, "max_output_tokens": 50})[-1]
    assert (last.type, last.response.status) == ("response.incomplete", "incomplete")
    assert last.response.incomplete_details.reason == "max_output_tokens"
    assert {item.status for item in last.response.output} == {"incomplete"}


def test_output_goes_back_as_the_same_prompt_as_a_chats(client, llm, say, monkeypatch):
    say(f"<think>Hm</think>So.{UP}")
    first = client.responses.parse(**ASK, tools=FUNCTIONS)
    prompts, submit = [], llm.submit
    monkeypatch.setattr(llm, "submit", lambda p, *a, **k: prompts.append(p) or submit(p, *a, **k))
    question = {"role": "user", "content": [{"type": "input_text", "text": "Hi"}]}
    result = {"type": "function_call_output", "call_id": first.output[-1].call_id, "output": "done"}
    for sent in first.output, [item.model_dump(warnings=False) for item in first.output]:
        ask = ASK | {"input": [question, *sent, result], "max_output_tokens": 1}
        client.responses.create(**ask, instructions="Go", tools=FUNCTIONS, store=False, include=[])
        assert llm.tokenizer.decode(prompts.pop()["input_ids"]) == (
            'In <tool_call>: movewait<system>Go<user>Hi<assistant>So.move{"direction": "up"}'
            "<tool>done<assistant>"
        )
    (answer,) = ResponseBody(input=sent).as_chat().messages  # this template shows no thought
    assert answer.reasoning_content == "Hm"


def test_structured_output_and_a_chosen_tool(client, llm):
    ask = ASK | {"extra_body": {"seed": 0, "thinking_token_budget": 2}}
    assert isinstance(client.responses.parse(**ask, text_format=Move).output_parsed, Move)
    choice = {"type": "function", "name": "move"}
    call = client.responses.create(**ask, tools=FUNCTIONS, tool_choice=choice).output[-1]
    assert Move.model_validate_json(call.arguments) and call.name == "move"


@pytest.mark.parametrize(
    ("more", "words"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"conversation": "conv_1"}, "conversation"),
        ({"tools": [{"type": "web_search"}]}, "web_search"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "item_reference"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input.0.content.0"),
        ({"text": {"format": {"type": "json_object", "schema": {"type": "array"}}}}, "json_schema"),
        ({"background": True}, "background"),
        ({"include": ["message.output_text.logprobs"]}, "include"),
    ],
)
def test_what_it_lacks_is_refused_by_name(client, more, words):
    with pytest.raises(openai.BadRequestError, match=words):
        client.responses.create(**ASK | more)


def test_only_the_protocols_metadata_is_echoed(server):
    body = b'{"input": "Hi", "max_output_tokens": 1, "metadata": {"a": "b", "c": [1e999]}}'
    status, response = server.send("/v1/responses", body)
    assert (status, response["metadata"]) == (200, {"a": "b"})


def test_a_failure_ends_the_stream(server, llm):
    ask = ASK | {"max_output_tokens": 1000, "ignore_eos": True, "stream": True}
    with server.open("/v1/responses", ask) as connection, connection.makefile("rb") as lines:
        assert b" 200 " in lines.readline()
        llm.close()
        assert b"event: response.failed\n" in lines
        failed = EVENT.validate_json(lines.readline().removeprefix(b"data: "))
    assert "shutting down" in failed.response.error.message
