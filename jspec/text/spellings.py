"""What vLLM, transformers and OpenAI call jspec's settings."""

# These mean just the same, so a record of a prompt file may use them.
SYNONYMS = {
    "max_tokens": "max_new_tokens",
    "max_completion_tokens": "max_new_tokens",
    "min_tokens": "min_new_tokens",
}

# What an error tells its reader to use instead.
ADVICE = SYNONYMS | {
    "do_sample": "temperature: 0 is greedy",
    "eos_token_id": "eos_ids",
    "guided_grammar": "grammar",
    "guided_json": "json_schema",
    "guided_regex": "regex",
    "ignore_eos": "eos_ids=[]",
    "lora_request": "adapter, with a name from set_adapter",
    "max_length": "max_new_tokens, which doesn't count the prompt",
    "num_return_sequences": "n",
    "response_format": "json_schema",
    "stop_strings": "stop",
    "stop_token_ids": "eos_ids, with the model's own among them",
    "tools": "chat_template_kwargs={'tools': ...}",
}
