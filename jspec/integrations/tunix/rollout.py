"""The rollout engine."""

import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
from flax import nnx
from jax import Array
from jax.sharding import Mesh
from tunix.generate import utils
from tunix.rl import common
from tunix.rl.rollout.base_rollout import BaseRollout, RolloutConfig, RolloutOutput

from jspec._internal._types import HfTokenizer
from jspec.integrations.tunix import sampling
from jspec.integrations.tunix.policy import Policy
from jspec.llm import LLM
from jspec.text.prompts import all_text
from jspec.text.results import Completion


class SpeculativeRollout(BaseRollout):
    """Samples from a Tunix actor with a `jspec.LLM`, as `ClusterConfig(rollout_engine=...)`.

    Calls from any number of threads share one batch, and weights may change while they run.

    Args:
        rollout_actor: Tunix's Llama3, Qwen2, Qwen3, Qwen3p5, Gemma or Gemma3, with or without LoRA.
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
        tokenizer: HfTokenizer,
        mesh: Mesh,
        rollout_config: RolloutConfig,
        **settings: Any,
    ) -> None:
        sampling.require_supported(rollout_config)
        self._policy = Policy(rollout_actor, tokenizer, mesh, rollout_config, **settings)
        self._seeds, self._own_thread = sampling.ChildSeeds(), threading.current_thread()
        # Tunix generates inside `with mesh`, where JAX compiles the conversion anew. This way the
        # first step pays for that, not the second.
        self._policy.release(free_weights=True)

    @property
    def llm(self) -> LLM:
        """The `LLM`, with the policy's weights. Training frees those, so ask again after a step."""
        return self._policy.llm

    def generate(
        self,
        prompts: Sequence[str] | None,
        rollout_config: RolloutConfig,
        *,
        prompt_token_ids: Sequence[Sequence[int] | np.ndarray] | None = None,
    ) -> RolloutOutput:
        """One completion for each prompt, up to but without its end token."""
        sampling.require_supported(rollout_config)
        given = utils.resolve_prompt_tokens(prompts, prompt_token_ids, self._policy.encode)
        # Tunix's trainer takes the padding id in a text for padding, wherever it stands.
        are_read = [(np.asarray(ids) != self.pad_id()) | (prompts is None) for ids in given]
        read = [np.asarray(ids)[is_read] for ids, is_read in zip(given, are_read, strict=True)]
        completions = self._complete(read, rollout_config)

        ends = [len(one.token_ids) - (one.finish_reason == "eos") for one in completions]
        kept = list(zip(completions, ends, strict=True))
        tokens = [np.array(one.token_ids[:end], np.int32) for one, end in kept]
        logprobs = [np.array(one.logprobs[:end], np.float32) for one, end in kept]
        routes = list(map(sampling.routes_of, completions, are_read, ends))
        room = rollout_config.kv_cache_size - rollout_config.max_tokens_to_generate
        padded, lengths, _ = utils.left_pad_prompt_tokens(
            given, rollout_config.max_prompt_length, self.pad_id(), max_allowed_length=room
        )
        return RolloutOutput(
            text=[self._policy.tokenizer.decode(ids.tolist()) for ids in tokens],
            logits=None,
            tokens=tokens,
            left_padded_prompt_tokens=padded,
            logprobs=logprobs if rollout_config.return_logprobs else None,
            prompt_lengths=lengths,
            routed_experts=routes if self._policy.routes_for(rollout_config) else None,
        )

    def get_per_token_logps(self, prompt_tokens: Array, completion_tokens: Array) -> Array:
        """[B, T] at temperature 1, from Tunix's own forward pass."""
        return common.compute_per_token_logps(
            *nnx.split(self.model()), prompt_tokens, completion_tokens, self.pad_id(), self.eos_id()
        )

    def update_params(
        self, params: nnx.State, filter_types: tuple[nnx.filterlib.Filter, ...] | None = None
    ) -> None:
        """Takes any part of the actor's state. Calls that are running go on under it."""
        self._policy.update(params)

    def release_for_training(
        self, free_weights: bool = True, src_state: nnx.State | None = None
    ) -> None:
        """Makes room for a trainer on the same devices, unless calls are running."""
        self._policy.release(free_weights)

    def close(self) -> None:
        """Frees the KV cache, and fails any call that is running. It can be used again."""
        self._policy.close()

    def pad_id(self) -> int:
        return self._policy.tokenizer.pad_id()

    def eos_id(self) -> int:
        return self._policy.tokenizer.eos_id()

    def model(self) -> nnx.Module:
        """The actor as it was at the last update."""
        return self._policy.actor

    def _complete(self, prompts: list[np.ndarray], config: RolloutConfig) -> list[Completion]:
        temperature, eos_ids = sampling.temperature_of(config), config.eos_tokens or [self.eos_id()]
        settings = sampling.llm_settings(temperature, config.top_p, config.top_k, eos_ids)
        settings |= {"seed": self._seed(config, len(prompts)), "progress": False}
        settings["return_routed_experts"] = bool(self._policy.routes_for(config))
        with self._policy.serving() as llm:
            unpadded = [all_text(ids) for ids in prompts]
            results = llm.generate(unpadded, config.max_tokens_to_generate, **settings)
        for index, result in enumerate(results):
            if result.finish_reason == "cancelled":
                raise RuntimeError(f"prompt {index} was cut short, since the rollout was closed")
        return results

    def _seed(self, config: RolloutConfig, prompts: int) -> Any:
        """Agents send every turn of every episode with one seed, yet each needs its own noise.

        Tunix tells a rollout nothing of their calls, but each has one prompt and a pool's thread.
        """
        if prompts == 1 and threading.current_thread() is not self._own_thread:
            return self._seeds.next(config.seed)
        return config.seed
