"""The arguments of the harness's `hf` model that `JspecLM` doesn't name, as those of `LLM`."""

import inspect
import os
from typing import Any

from jspec.llm import LLM
from jspec.models.checkpoints.source import Source
from jspec.pallas.backends import BACKENDS

_ON_A_MESH = "give an LLM that has a mesh as pretrained"
_OWN_READER = "jspec reads a GPTQ checkpoint by itself, so leave it out"
_IN_SAFETENSORS = "use a checkpoint in safetensors"
_FITS_THE_DEVICE = "jspec keeps all the weights on the device"
# The values at which each means what jspec does, and what to use for the others.
_FIXED: dict[str, tuple[tuple[object, ...], str]] = {
    "autogptq": ((False,), _OWN_READER),
    "backend": (("default", "causal"), "jspec runs only causal models"),
    "delta": ((), "add the weights yourself, and give that folder as pretrained"),
    "gguf_file": ((), _IN_SAFETENSORS),
    "gptqmodel": ((False,), _OWN_READER),
    "logits_cache": ((True, False), "it is True or False"),
    "max_cpu_memory": ((), _FITS_THE_DEVICE),
    "max_memory_per_gpu": ((), _FITS_THE_DEVICE),
    "mixed_precision_dtype": ((), "use compute_dtype"),
    "offload_folder": (("./offload",), _FITS_THE_DEVICE),
    "parallelize": ((False,), _ON_A_MESH),
    "softmax_dtype": (("float32",), "jspec always takes it in float32"),
    "subfolder": (("",), "download that folder, and give its path as pretrained"),
    "tp_plan": ((), _ON_A_MESH),
    "truncation": ((False,), "a long context always loses its start; max_length sets how much"),
    "use_fast_tokenizer": ((True,), "give the tokenizer itself as tokenizer"),
}


def llm_settings(pretrained: Any, given: dict[str, Any]) -> dict[str, Any]:
    settings = {name: value for name, value in given.items() if value is not None}
    for name in {"dtype", "softmax_dtype"} & settings.keys():
        if type(settings[name]).__module__ == "torch":
            settings[name] = str(settings[name]).removeprefix("torch.")
    if settings.get("dtype") == "auto":
        del settings["dtype"]
    for name in sorted(_FIXED.keys() & settings.keys()):
        harmless, advice = _FIXED[name]
        if settings[name] in harmless:
            del settings[name]
        elif name != "backend" or settings[name] not in BACKENDS:
            raise ValueError(f"jspec doesn't support {name}={settings[name]}: {advice}")
    if "peft" in settings:
        if settings.setdefault("adapter", peft := settings.pop("peft")) != peft:
            raise ValueError("peft and adapter mean the same: give one")
        if isinstance(pretrained, str | os.PathLike):  # `hf` never takes the adapter's tokenizer
            settings.setdefault("tokenizer", Source(pretrained, settings.get("revision")))
    known = list(inspect.signature(LLM).parameters)[1:]
    if unknown := settings.keys() - set(known):
        raise ValueError(
            f"{min(unknown)} is no setting of jspec's. Besides the harness's own, it takes "
            f"{', '.join(known)}"
        )
    return settings
