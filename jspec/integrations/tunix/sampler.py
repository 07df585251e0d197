"""The asynchronous sampler, for Tunix's `dist_rl`."""

import asyncio
import dataclasses
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NoReturn, TypeVar

import jax
import numpy as np
from flax import nnx
from jax.sharding import Mesh
from tunix.dist_rl.rollout.sampler import (
    LoadInfo,
    SamplingParams,
    SamplingRequest,
    SamplingResponse,
    WeightSyncRequest,
)
from tunix.rl.rollout.base_rollout import RolloutConfig
from tunix.rl.utils import get_pytree_mesh_info

from jspec._internal._types import HfTokenizer
from jspec.integrations.tunix import sampling
from jspec.integrations.tunix.policy import Policy, Version
from jspec.llm import LLM
from jspec.llm.handle import RequestHandle
from jspec.text.prompts import all_text
from jspec.text.results import Completion

T = TypeVar("T")

_SYNC_MODES = ("none", "noop", "in_memory")
_PARAMS = [field.name for field in dataclasses.fields(SamplingParams)]
_FINISH_REASONS = {"eos": "stop", "context": "length"}  # where Tunix's differ


class SpeculativeSampler:
    """Tunix's `Sampler` protocol over a `jspec.LLM`, for a `RolloutManager` or `RolloutWorker`.

    The first four arguments are those of Tunix's `VanillaSampler`.

    Args:
        server_id: a name for it.
        config: gives the end tokens and the seed, and the settings of requests that have none.
        transformer: Tunix's Llama3, Qwen2, Qwen3, Qwen3p5, Gemma or Gemma3, with or without LoRA.
        tokenizer: any that Tunix takes.
        mesh: as for `SpeculativeRollout`. By default the one that the transformer lies on.
        **settings: for `jspec.LLM`, such as `draft_model_uri` or `batch_size`.

    Attributes:
        llm: the `LLM`.
        policy_version: that of the weights that it samples with.
    """

    def __init__(
        self,
        server_id: str,
        config: RolloutConfig,
        transformer: nnx.Module,
        tokenizer: HfTokenizer,
        *,
        mesh: Mesh | None = None,
        **settings: Any,
    ) -> None:
        sampling.require_supported(config)
        if config.weight_sync_mode not in _SYNC_MODES:
            raise ValueError(
                f"jspec's sampler needs a weight_sync_mode in {_SYNC_MODES}, "
                f"got {config.weight_sync_mode!r}"
            )
        if jax.process_count() > 1:
            raise ValueError("jspec's sampler can't span the processes of jax.distributed")
        if mesh is None:
            mesh = get_pytree_mesh_info(nnx.state(transformer))
            mesh = mesh or Mesh(jax.local_devices()[:1], "fsdp")
        self.server_id, self.config, self.policy_version = server_id, config, 0
        self._policy = Policy(transformer, tokenizer, mesh, config, **settings)
        self.llm: LLM = self._policy.llm
        self._seeds, self._is_stopped = sampling.ChildSeeds(), False
        self._before_sync: tuple[Version, int] | None = None
        # What could block runs here, in order: an abort can't overtake the sync that it undoes.
        self._thread = ThreadPoolExecutor(1, "jspec-sampler")

    def initialize(self) -> None:
        """Does nothing, since the constructor sets everything up."""

    async def start(self) -> None:
        """Needed only after `stop`."""
        await self._in_order(setattr, self, "_is_stopped", False)

    async def stop(self) -> None:
        """Cancels every request, frees the KV cache, and refuses new requests until `start`."""
        await self._in_order(self._stop)

    async def pause(self, mode: str = "keep", *, clear_cache: bool = False) -> None:
        """Returns once no step is under way. Requests keep their text, and wait for `resume`."""
        if mode != "keep":
            raise ValueError(f"jspec's sampler pauses only with mode='keep', got {mode!r}")
        await self._in_order(lambda: self.llm.pause(free_memory=clear_cache))

    async def resume(self) -> None:
        await self._in_order(self.llm.resume)

    async def sample(
        self, sampling_requests: SamplingRequest | Sequence[SamplingRequest], **params: Any
    ) -> SamplingResponse | list[SamplingResponse]:
        """A response for each request. Cancelling the task cancels them.

        `params` replace fields of each request's `SamplingParams`. A failure raises, since Tunix's
        collector would take a response with an `error` for an answer.
        """
        if unknown := sorted(params.keys() - _PARAMS):
            raise ValueError(f"jspec's sampler has no setting {unknown[0]!r}; it has {_PARAMS}")
        if isinstance(sampling_requests, SamplingRequest):
            return await self._sample(sampling_requests, params)
        tasks = [asyncio.create_task(self._sample(one, params)) for one in sampling_requests]
        try:
            return await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()

    async def get_load_info(self) -> LoadInfo:
        """As in vLLM, the KV cache's usage is a share of 1."""
        stats = self.llm.stats()
        return LoadInfo(
            num_requests_waiting=stats.waiting,
            num_requests_running=stats.running,
            kv_cache_usage_perc=stats.kv_cache_usage,
        )

    async def get_mesh(self) -> Mesh:
        return self._policy.mesh

    def routed_experts_shape(self) -> tuple[int, int] | None:
        """The layers and the experts that each chooses, if the config asks for routes."""
        return self._policy.routes_for(self.config)

    def get_target_state(self) -> nnx.State:
        """The shapes and types of the weights that `weight_sync` takes."""
        state = nnx.state(self._policy.actor, nnx.Param)
        return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), state)

    async def bind_weight_sync(self, sync_request: WeightSyncRequest | None = None) -> None:
        """Weights come inside the request, so there is no transport to bind."""

    async def pre_weight_sync(
        self, sync_request: WeightSyncRequest | None = None, *, partial_rollout: bool = False
    ) -> None:
        """Pauses. The manager has drained what it wants to, so the rest are kept in either mode."""
        await self.pause()

    async def weight_sync(self, sync_request: WeightSyncRequest) -> int:
        """Takes the request's `weights`, any part of the actor's state, and returns its version."""
        if sync_request is None:
            raise ValueError("weight_sync needs a WeightSyncRequest, got None")
        if sync_request.weights is None and self.config.weight_sync_mode != "noop":
            raise ValueError("jspec's sampler needs the weights in WeightSyncRequest.weights")
        await self._in_order(self._sync, sync_request)
        return sync_request.policy_version

    async def post_weight_sync(self, sync_request: WeightSyncRequest | None = None) -> None:
        """Lets go of the old weights, and resumes."""
        await self._in_order(self._end_sync, False)

    async def abort_weight_sync(self, sync_request: WeightSyncRequest | None = None) -> None:
        """Goes back to the weights of the last `post_weight_sync`, and resumes."""
        await self._in_order(self._end_sync, True)

    async def get_weight_sync_metadata(self, **_: object) -> NoReturn:
        raise NotImplementedError(
            "jspec's sampler has no get_weight_sync_metadata: it takes weights only in memory"
        )

    async def get_transfer_status(self, *_: object, **__: object) -> NoReturn:
        raise NotImplementedError(
            "jspec's sampler has no get_transfer_status: weights are in once weight_sync returns"
        )

    async def migrate_kv_cache(self, *_: object, **__: object) -> NoReturn:
        raise NotImplementedError(
            "jspec's sampler has no migrate_kv_cache: send the prompt to the other sampler"
        )

    async def _sample(self, request: SamplingRequest, changes: dict[str, Any]) -> SamplingResponse:
        params = dataclasses.replace(self._params_of(request), **changes)
        sampling.require_supported(params)
        sampling.require_supported(request, images=None, audios=None)
        submitted = self._thread.submit(self._submit, request.prompt, params)
        try:
            completion = await (await asyncio.wrap_future(submitted))
        except asyncio.CancelledError:
            submitted.add_done_callback(_cancel)  # the thread may be submitting it right now
            raise
        has_logprobs = params.return_logprobs or self.config.return_logprobs
        text_ids = completion.token_ids[: -1 if completion.finish_reason == "eos" else None]
        start = max(params.routed_experts_prompt_start, request.routed_experts_prompt_start)
        routes = completion.routed_experts
        return SamplingResponse(
            request_id=request.request_id,
            text=self._policy.tokenizer.decode(text_ids),
            prompt_token_ids=np.array(completion.prompt_token_ids, np.int32),
            token_ids=np.array(completion.token_ids, np.int32),
            logprobs=np.array(completion.logprobs, np.float32) if has_logprobs else None,
            finish_reason=_FINISH_REASONS.get(completion.finish_reason, completion.finish_reason),
            routed_experts=None if routes is None else routes[start:],
        )

    def _params_of(self, request: SamplingRequest) -> SamplingParams:
        if not isinstance(request, SamplingRequest):
            raise TypeError(f"sample takes SamplingRequests, got a {type(request).__name__}")
        params = request.sampling_params or SamplingParams(
            max_tokens=self.config.max_tokens_to_generate,
            temperature=sampling.temperature_of(self.config),
            top_p=self.config.top_p,
            top_k=self.config.top_k,
        )
        own = {"max_tokens": request.max_tokens, "cache_salt": request.cache_salt}
        return dataclasses.replace(params, **{name: x for name, x in own.items() if x is not None})

    def _submit(self, prompt: object, params: SamplingParams) -> RequestHandle[Completion]:
        if self._is_stopped:
            raise RuntimeError(f"the sampler {self.server_id} is stopped: call start first")
        ids = np.asarray(self._policy.encode(prompt) if isinstance(prompt, str) else prompt)
        if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
            raise TypeError(f"a prompt must be text or a row of token ids, got {prompt!r:.80}")
        if params.seed is None:
            seed = self._seeds.next(self.config.seed)
        else:  # an episode's turns all bring one seed, and the same noise would bias the later ones
            seed = sampling.child_seed(params.seed, len(ids))
        eos_ids = self.config.eos_tokens or [self._policy.tokenizer.eos_id()]
        settings = sampling.llm_settings(params.temperature, params.top_p, params.top_k, eos_ids)
        settings |= {"seed": seed, "cache_salt": params.cache_salt}
        settings["return_routed_experts"] = bool(self._policy.routes_for(params, self.config))
        with self._policy.serving() as llm:
            return llm.submit(all_text(ids), params.max_tokens, **settings)

    def _sync(self, request: WeightSyncRequest) -> None:
        with self._policy.serving():
            self._before_sync = self._before_sync or (self._policy.version(), self.policy_version)
            if request.weights is not None:
                self._policy.update(request.weights)
        self.policy_version = request.policy_version

    def _end_sync(self, undoes: bool) -> None:
        if undoes and self._before_sync:
            version, self.policy_version = self._before_sync
            self._policy.restore(version)
        self._before_sync = None
        self.llm.resume()

    def _stop(self) -> None:
        self._is_stopped = True
        self.llm.close()

    async def _in_order(self, function: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.wrap_future(self._thread.submit(function, *arguments))


def _cancel(submitted: Future[RequestHandle[Completion]]) -> None:
    if not submitted.cancelled() and submitted.exception() is None:  # or there is no request
        submitted.result().cancel()
