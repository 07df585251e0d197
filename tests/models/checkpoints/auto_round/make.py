"""Writes the folders beside it with auto-round 0.16: `python -m tests.models.auto_round.make`."""

import copy
import shutil
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
from auto_round import AutoRound

from tests import tiny

SIZES = {"vocab_size": 20, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1, "tie_word_embeddings": True}

for method in "gptq", "awq":
    torch.manual_seed(0)
    scratch, folder = Path(tempfile.mkdtemp()), Path(__file__).parent / method
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES, **HEADS))
    for weight in model.parameters():
        weight.data.normal_(0, 0.3)
    model.half().save_pretrained(scratch)
    tiny.save_tokenizer(scratch)
    tokenizer = transformers.AutoTokenizer.from_pretrained(scratch)
    settings = {"bits": 4, "group_size": 32, "sym": False, "iters": 0, "disable_opt_rtn": True}
    rounding = AutoRound(model, tokenizer, device_map="cpu", **settings)
    rounded = copy.deepcopy(rounding.quantize()[0]).float()
    rounding.save_quantized(str(scratch / "out"), format=f"auto_{method}")
    folder.mkdir(exist_ok=True)
    for name in "config.json", "model.safetensors":
        shutil.copyfile(scratch / "out" / name, folder / name)
    np.save(folder / "logits.npy", rounded(torch.arange(20)[None]).logits[0].detach().numpy())
