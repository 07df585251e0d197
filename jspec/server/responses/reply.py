"""A chat's answer, as a response or as its events."""

import itertools
import time

from jspec._internal._types import JsonObject
from jspec.server.bodies import ChatBody
from jspec.server.chat import ChatReply
from jspec.server.encoding import json_bytes
from jspec.server.reply import Encode
from jspec.server.responses.body import ResponseBody
from jspec.server.responses.output import ResponseOutput
from jspec.server.served import ServedModel

_STATUSES = {"length": "incomplete", "abort": "cancelled"}  # by finish reason
_ECHOED = {
    *("instructions", "max_output_tokens", "parallel_tool_calls", "temperature", "top_p"),
    *("text", "reasoning", "tool_choice", "truncation", "background"),
}


class ResponseReply(ChatReply):
    def __init__(self, served: ServedModel, body: ResponseBody, chat: ChatBody) -> None:
        super().__init__(served, chat)
        self._header["id"] = f"resp_{self.request_id}"
        self._asked, self._output, self._status = body, ResponseOutput(), "in_progress"
        self._fields: JsonObject = {}
        self._numbers = itertools.count()
        self._has_events = False

    def _submit_all(self) -> None:
        super()._submit_all()
        asked = self._asked
        self._fields = asked.model_dump(include=_ECHOED, by_alias=True) | {
            "id": self._header["id"],
            "object": "response",
            "created_at": self._header["created"],
            "model": self._header["model"],
            "text": {"format": asked.text.format.model_dump(by_alias=True, exclude_unset=True)},
            "tools": [tool.model_dump(by_alias=True, exclude_unset=True) for tool in asked.tools],
            "metadata": asked.echoed_metadata,
            "store": False,
            "error": None,
            "incomplete_details": None,
            "usage": None,
        }

    def _whole(self, choices: list[JsonObject]) -> JsonObject:
        self._take(choices[0], choices[0]["message"])
        return self._final_response()

    def _events(self, choice: JsonObject, encode: Encode) -> bytes:
        events = []
        if not self._has_events:
            self._has_events, response = True, self._response()
            kinds = "response.created", "response.in_progress"
            events = [{"type": kind, "response": response} for kind in kinds]
        return self._encoded(events + self._take(choice, choice["delta"]), encode)

    def _last_events(self) -> bytes:
        kind = "response.completed" if self._status == "completed" else "response.incomplete"
        return self._encoded([{"type": kind, "response": self._final_response()}])

    def failure_events(self, error: JsonObject) -> bytes:
        self._status, events = "failed", self._output.finish("incomplete")
        cause = {"code": "server_error", "message": error["error"]["message"]}
        failure = {"type": "response.failed", "response": self._response() | {"error": cause}}
        return self._encoded([*events, failure])

    def _take(self, choice: JsonObject, message: JsonObject) -> list[JsonObject]:
        events = self._output.add(message, self._readers[0].message.calls if self._readers else ())
        if reason := choice["finish_reason"]:
            self._status = _STATUSES.get(reason, "completed")
            events += self._output.finish("incomplete" if reason in _STATUSES else "completed")
        return events

    def _response(self) -> JsonObject:
        return self._fields | {"status": self._status, "output": list(self._output.items)}

    def _final_response(self) -> JsonObject:
        counts = self._usage(is_final=True)
        cached = counts.get("prompt_tokens_details", {"cached_tokens": 0})
        usage = {
            "input_tokens": counts["prompt_tokens"],
            "input_tokens_details": cached | {"cache_write_tokens": 0},
            "output_tokens": counts["completion_tokens"],
            "output_tokens_details": {"reasoning_tokens": self._thought_tokens},
            "total_tokens": counts["total_tokens"],
        }
        response = self._response() | {"usage": usage}
        if self._status == "incomplete":
            response["incomplete_details"] = {"reason": "max_output_tokens"}
        elif self._status == "completed":
            response["completed_at"] = int(time.time())
        return response

    def _encoded(self, events: list[JsonObject], encode: Encode = json_bytes) -> bytes:
        for event in events:
            event["sequence_number"] = next(self._numbers)
        return b"".join(
            b"event: %s\ndata: %s\n\n" % (one["type"].encode(), encode(one)) for one in events
        )
