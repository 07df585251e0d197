"""Other projects' clients, against a server on loopback whose model is named "local".

`make test-clients` runs it, in an environment that has them and no jspec.
"""

import asyncio
import json
import os
import sys

URL = sys.argv[1]
QUESTION = "What is the temperature in Paris? Use the tool."
CHAT = [{"role": "user", "content": QUESTION}]
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTION = {
    "name": "get_temperature",
    "description": "Gets the current temperature in a city.",
    "parameters": PARAMETERS,
}
RESULT = "17 degrees Celsius"


def stay_on_loopback(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo"):
        host = arguments[1][0] if event == "socket.connect" else arguments[0]
        if host not in ("127.0.0.1", b"127.0.0.1"):
            raise PermissionError(f"a client tried to reach {host}")


async def agents_sdk():
    import agents
    import openai
    import pydantic

    agents.set_tracing_disabled(True)
    agents.set_default_openai_client(openai.AsyncOpenAI(base_url=URL), use_for_tracing=False)
    cities = []

    @agents.function_tool
    def get_temperature(city: str) -> str:
        """Gets the current temperature in a city."""
        cities.append(city)
        return RESULT

    class Capital(pydantic.BaseModel):
        city: str

    settings = agents.ModelSettings(temperature=0, max_tokens=80)
    agent = agents.Agent("Helper", model="local", model_settings=settings, tools=[get_temperature])
    whole = await agents.Runner.run(agent, QUESTION, max_turns=3)
    streamed = agents.Runner.run_streamed(agent, QUESTION, max_turns=3)
    events = [one.data.type async for one in streamed.stream_events() if hasattr(one, "data")]
    assert cities == ["Paris"] * 2 and events.count("response.function_call_arguments.delta") > 1
    assert "17" in whole.final_output and streamed.final_output == whole.final_output
    typed = await agents.Runner.run(
        agent.clone(tools=[], output_type=Capital), "What is the capital of Italy?"
    )
    assert typed.final_output == Capital(city="Rome")
    return whole.final_output


async def litellm():
    import litellm

    litellm.telemetry = False
    ask = {"model": "hosted_vllm/local", "api_base": URL, "temperature": 0, "max_tokens": 80}
    ask["tools"] = [{"type": "function", "function": FUNCTION}]
    chunks = [one async for one in await litellm.acompletion(**ask, messages=CHAT, stream=True)]
    message = litellm.stream_chunk_builder(chunks).choices[0].message
    (call,) = message.tool_calls
    assert json.loads(call.function.arguments) == {"city": "Paris"}
    result = {
        "role": "tool",
        "tool_call_id": call.id,
        "name": call.function.name,
        "content": RESULT,
    }
    answer = await litellm.acompletion(**ask, messages=[*CHAT, message, result])
    assert "17" in answer.choices[0].message.content
    response = await litellm.aresponses(
        "Say hello.", "openai/local", api_base=URL, max_output_tokens=30
    )
    assert response.output_text
    return answer.choices[0].message.content


async def inspect_ai():
    from inspect_ai.model import GenerateConfig, get_model
    from inspect_ai.tool import ToolDef

    async def get_temperature(city: str) -> str:
        return RESULT

    config = GenerateConfig(temperature=0, max_tokens=80, max_retries=0)
    model = get_model("vllm/local", base_url=URL, api_key="none", config=config)
    tool = ToolDef(get_temperature, FUNCTION["name"], FUNCTION["description"], {"city": "A city."})
    messages, output = await model.generate_loop(QUESTION, [tool])
    assert messages[0].tool_calls[0].arguments == {"city": "Paris"} and "17" in output.completion
    scoring = GenerateConfig(prompt_logprobs=1, logprobs=True, top_logprobs=30, max_tokens=1)
    scored = await model.generate("The capital of France is Paris.", config=scoring)
    (choice,) = scored.choices
    assert len(choice.prompt_logprobs.content) == scored.usage.input_tokens - 1
    assert "of France is Paris." in "".join(one.token for one in choice.prompt_logprobs.content)
    assert len(choice.logprobs.content[0].top_logprobs) == 30
    return output.completion


async def verifiers():
    import verifiers as vf
    from datasets import Dataset

    def get_temperature(city: str) -> str:
        """Gets the current temperature in a city."""
        return RESULT

    def has_the_result(completion) -> float:
        return float("17" in completion[-1]["content"])

    environment = vf.ToolEnv(
        dataset=Dataset.from_list([{"question": QUESTION}]),
        tools=[get_temperature],
        rubric=vf.Rubric([has_the_result]),
        max_turns=3,
    )
    for_training = {"return_token_ids": True, "top_k": -1, "min_p": 0.0}
    for_training |= {"skip_special_tokens": False, "spaces_between_special_tokens": False}
    results = await environment.evaluate(
        vf.ClientConfig(api_base_url=URL, api_key_var="OPENAI_API_KEY", max_retries=0),
        "local",
        {"temperature": 0, "max_tokens": 80, "logprobs": True, "extra_body": for_training},
        state_columns=["trajectory"],
    )
    (rollout,) = results["outputs"]
    assert rollout["reward"] == 1 and len(rollout["trajectory"]) == 2, rollout
    for tokens in (step["tokens"] for step in rollout["trajectory"]):
        assert len(tokens["completion_ids"]) == len(tokens["completion_logprobs"]) > 0
    return rollout["completion"][-1]["content"]


async def main():
    for client in agents_sdk, litellm, inspect_ai, verifiers:
        print(f"{client.__name__}: {await client()!r}", flush=True)


if __name__ == "__main__":
    sys.addaudithook(stay_on_loopback)
    os.environ.pop("INSPECT_TELEMETRY", None)
    os.environ |= {
        "OPENAI_API_KEY": "none",
        "OPENAI_BASE_URL": URL,
        "OPENAI_AGENTS_DISABLE_TRACING": "1",
        "LITELLM_LOCAL_MODEL_COST_MAP": "True",
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "no_proxy": "127.0.0.1",
    }
    asyncio.run(main())
