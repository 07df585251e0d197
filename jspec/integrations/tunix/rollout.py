"""The rollout engine."""

import contextlib
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax import Array
from jax.sharding import Mesh
from tunix.generate import utils
from tunix.generate.tokenizer_adapter import TokenizerAdapter
from tunix.rl import common, reshard
from tunix.rl.rollout.base_rollout import BaseRollout, RolloutConfig, RolloutOutput

from jspec.integrations.tunix.conversion import Conversion, Weights
from jspec.llm import LLM
from jspec.text.results import Completion
from jspec.text.seeds import DEFAULT_SEED

# Fields of `RolloutConfig`, each with the only value that is supported.
_FIXED = {"beam_size": None, "num_logprobs": 1, "return_logits": False}


class SpeculativeRollout(BaseRollout):
    """Samples from a Tunix actor with a `jspec.LLM`, as `ClusterConfig(rollout_engine=...)`.

    Args:
        rollout_actor: Tunix's Llama3, Qwen2, Qwen3, Gemma or Gemma3, with or without LoRA.
        tokenizer: any that Tunix takes.
        mesh: the rollout's. Heads are split over its axis "tp", and the batch over the others.
        rollout_config: the one for training, whose `data_type` is the type to compute in.
        **settings: for `jspec.LLM`, such as `draft_model_uri` or `batch_size`. Tunix gives only the
            arguments above, so bind these with `functools.partial`.
    """

    def __init__(
        self,
        *,
        rollout_actor: nnx.Module,
        tokenizer: Any,
        mesh: Mesh,
        rollout_config: RolloutConfig,
        **settings: Any,
    ) -> None:
        _require_supported(rollout_config)
        is_adapted = isinstance(tokenizer, TokenizerAdapter)
        self._tokenizer = tokenizer if is_adapted else TokenizerAdapter(tokenizer)
        # Not `mesh`: Tunix would take an attribute of that name for a mesh to use instead.
        self._mesh = Mesh(jax.local_devices()[:1], "fsdp") if mesh.empty else mesh
        self._conversion = Conversion(rollout_actor, self._mesh, rollout_config.data_type)
        self._lock = threading.RLock()  # agents generate from many threads
        self._weights: Weights | None = None  # the LLM's, while they are the policy's

        self._policy: Any = nnx.clone(rollout_actor)
        self.update_params(nnx.state(rollout_actor))
        with self._own_context():
            self._weights = self._conversion.weights(self._policy)
            decoder = self._conversion.decoder(self._weights, (self.eos_id(),))
            mesh = self._conversion.mesh
            self._llm = LLM(decoder, tokenizer=self._tokenizer, mesh=mesh, **settings)
        # Tunix generates inside `with mesh`, where JAX compiles the conversion anew. This way the
        # first step pays for that, not the second.
        self._free_weights()

    @property
    def llm(self) -> LLM:
        """The `LLM`, with the policy's weights. Training frees those, so ask again after a step."""
        with self._own_context():
            if self._weights is None:
                weights = self._conversion.weights(self._policy)
                self._llm.set_params(weights)
                self._weights = weights
            return self._llm

    def generate(
        self,
        prompts: Sequence[str] | None,
        rollout_config: RolloutConfig,
        *,
        prompt_token_ids: Sequence[Sequence[int] | np.ndarray] | None = None,
    ) -> RolloutOutput:
        """One completion for each prompt, up to but without its end token."""
        _require_supported(rollout_config)
        given = utils.resolve_prompt_tokens(prompts, prompt_token_ids, self._encode)
        # Tunix's trainer takes the padding id in a text for padding, wherever it stands.
        read = given if prompts is None else [ids[ids != self.pad_id()] for ids in given]
        completions = self._complete(read, rollout_config)

        ends = [len(one.token_ids) - (one.finish_reason == "eos") for one in completions]
        kept = list(zip(completions, ends, strict=True))
        tokens = [np.array(one.token_ids[:end], np.int32) for one, end in kept]
        logprobs = [np.array(one.logprobs[:end], np.float32) for one, end in kept]
        room = rollout_config.kv_cache_size - rollout_config.max_tokens_to_generate
        padded, lengths, _ = utils.left_pad_prompt_tokens(
            given, rollout_config.max_prompt_length, self.pad_id(), max_allowed_length=room
        )
        return RolloutOutput(
            text=[self._tokenizer.decode(ids.tolist()) for ids in tokens],
            logits=None,
            tokens=tokens,
            left_padded_prompt_tokens=padded,
            logprobs=logprobs if rollout_config.return_logprobs else None,
            prompt_lengths=lengths,
        )

    def get_per_token_logps(self, prompt_tokens: Array, completion_tokens: Array) -> Array:
        """[B, T] at temperature 1, from Tunix's own forward pass."""
        return common.compute_per_token_logps(
            *nnx.split(self._policy), prompt_tokens, completion_tokens, self.pad_id(), self.eos_id()
        )

    def update_params(self, params: nnx.State, filter_types: tuple[Any, ...] | None = None) -> None:
        """Takes any part of the actor's state. It is converted when it is next needed."""
        memory_kind = jax.tree.leaves(params)[0].sharding.memory_kind  # the host's, if offloaded
        shardings = reshard.get_shardings_on_mesh(params, self._mesh, memory_kind)
        with self._lock:
            self._free_weights()
            nnx.update(self._policy, reshard.reshard_pytree(params, shardings))
            # A learner sends no updates to a model whose arrays are all the actor's own.
            norm = self._policy.final_norm
            nnx.update(norm, jax.tree.map(_copied, nnx.state(norm)))

    def release_for_training(
        self, free_weights: bool = True, src_state: nnx.State | None = None
    ) -> None:
        """Makes room for a trainer on the same devices."""
        with self._lock:
            self._llm.pause(free_memory=True)
            self._llm.resume()
        if free_weights:
            self._free_weights()

    def pad_id(self) -> int:
        return self._tokenizer.pad_id()

    def eos_id(self) -> int:
        return self._tokenizer.eos_id()

    def model(self) -> nnx.Module:
        """The actor as it was at the last update."""
        return self._policy

    def _encode(self, text: str) -> list[int]:
        start = self._tokenizer.bos_id()  # 0 and None both mean that there is none
        ids = self._tokenizer.encode(text)
        return self._tokenizer.dedup_bos_ids([start, *ids] if start else ids)

    def _complete(self, prompts: list[np.ndarray], config: RolloutConfig) -> list[Completion]:
        settings: dict[str, Any] = {
            "seed": DEFAULT_SEED if config.seed is None else config.seed,
            "eos_ids": config.eos_tokens or [self.eos_id()],
            "logprobs": "tempered",
            "progress": False,
        }
        if config.top_p is not None:  # or else it is greedy, whatever the temperature
            top_k = max(config.top_k or 0, 0)
            settings |= {"temperature": config.temperature, "top_p": config.top_p, "top_k": top_k}
        results, budget = {}, config.max_tokens_to_generate
        with self._own_context():
            for index, result in self.llm.as_completed(prompts, budget, **settings):
                if result.error:
                    raise ValueError(f"prompt {index} failed: {result.error}")
                results[index] = result
        return [results[index] for index in range(len(prompts))]

    @contextlib.contextmanager
    def _own_context(self) -> Iterator[None]:
        """Takes the lock, and hides any mesh that the caller has set: its axes are Tunix's."""
        with self._lock, jax.set_mesh(None):
            yield

    def _free_weights(self) -> None:
        with self._lock:
            for weight in jax.tree.leaves(self._weights):
                weight.delete()
            self._weights = None


def _copied(array: Array) -> Array:
    return jax.device_put(array, array.sharding, may_alias=False)


def _require_supported(config: RolloutConfig) -> None:
    for name, supported in _FIXED.items():
        if (value := getattr(config, name)) != supported:
            raise ValueError(f"jspec's rollouts need {name}={supported}, got {value!r}")
