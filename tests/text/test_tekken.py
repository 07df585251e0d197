import base64
import json
import shutil

import pytest

from jspec import LLM

pytest.importorskip("transformers.integrations.mistral.tokenizer")

SPECIALS = ["<unk>", "<s>", "</s>", "[INST]", "[/INST]"]


@pytest.fixture
def folder(checkpoint, tmp_path):
    """A Mistral whose only tokenizer file is tekken.json."""
    shutil.copy(checkpoint / "model.safetensors", tmp_path)
    config = json.loads((checkpoint / "config.json").read_text())
    config |= {"model_type": "mistral", "num_key_value_heads": 4, "eos_token_id": 2}
    (tmp_path / "config.json").write_text(json.dumps(config))
    vocabulary = [
        {"rank": n, "token_bytes": base64.b64encode(bytes([n])).decode(), "token_str": None}
        for n in range(255)
    ]
    sizes = {"num_vocab_tokens": 255, "default_vocab_size": 260, "default_num_special_tokens": 5}
    tekken = {
        "config": {"pattern": r"\S+|\s+", "version": "v3", **sizes},
        "vocab": vocabulary,
        "special_tokens": [
            {"rank": n, "token_str": token, "is_control": True} for n, token in enumerate(SPECIALS)
        ],
    }
    (tmp_path / "tekken.json").write_text(json.dumps(tekken))
    template = "{{ bos_token }}[INST]{{ messages[0].content }}[/INST]"
    (tmp_path / "chat_template.jinja").write_text(template)
    return tmp_path


def test_chats_stops_and_grammars_work_with_only_tekken_json(folder):
    llm = LLM(folder, drafter=None)
    chat = llm.generate([{"role": "user", "content": "Hi"}], regex="yes, (a|b) then", stop=" th")
    assert llm.tokenizer.decode(chat.prompt_token_ids) == "<s>[INST]Hi[/INST]"
    assert chat.text in ("yes, a", "yes, b") and chat.finish_reason == "stop"
    assert llm.generate("Hi", 1).prompt_token_ids == [1, 5 + ord("H"), 5 + ord("i")]
