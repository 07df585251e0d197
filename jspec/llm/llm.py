"""Text in, text out."""

import contextlib
import dataclasses
import os
from collections.abc import Collection, Generator, Iterator, Mapping, Sequence
from types import EllipsisType
from typing import Any, Literal, Self, Unpack, overload

from jax.sharding import Mesh
from jax.typing import DTypeLike

from jspec import heads, models
from jspec._internal import _checks, _disk_cache, _fork, _mesh
from jspec._internal._types import HfTokenizer, Params
from jspec.drafters.protocol import Drafter
from jspec.engine.drafts.speculation import SELF, Speculation
from jspec.engine.placement import replica_meshes
from jspec.engine.replicas import Replicas
from jspec.engine.stats import EngineStats
from jspec.engine.step_timer import StepTimer
from jspec.llm.adapters import checked_copy
from jspec.llm.bans import BanMaker
from jspec.llm.call import Call
from jspec.llm.client import EngineClient
from jspec.llm.completer import Completer
from jspec.llm.drafter_choice import read_settings, speculation_of
from jspec.llm.engine_forms import QuantizeDraft, check_quantize_draft
from jspec.llm.handle import RequestHandle
from jspec.llm.info import ModelInfo, info_of
from jspec.llm.loading import Loader, is_uri
from jspec.llm.poor_drafts import PoorDrafts
from jspec.llm.scores import PairSettings, ScoreHandle, ScoreSettings, score_call, scores
from jspec.llm.settings import (
    AnySamples,
    CallSettings,
    MoreSettings,
    NSamples,
    OneSample,
    PerPrompt,
    Seed,
    Stop,
    engine_settings,
)
from jspec.llm.weights import Weights
from jspec.models.adapters.adapter import Adapter, sites_of
from jspec.models.checkpoints.digest import digest
from jspec.models.checkpoints.generation import sampling_defaults
from jspec.models.checkpoints.quantized_tensors import holds_mtp
from jspec.models.checkpoints.updating import read_params
from jspec.models.protocol import Model
from jspec.models.weights.quantizing import check_kind
from jspec.quantized import Kind
from jspec.sampling import GREEDY
from jspec.text import tokenizer as tokenizers
from jspec.text.prompts import OnePrompt, Prompt, Prompts, Tokenized, split
from jspec.text.results import CUT_SHORT, FAILED, Completion, Score
from jspec.text.seeds import SeedStream


class LLM:
    """A model with its tokenizer, decoding speculatively.

    Any number of threads and tasks may use it, and their requests share its batch.

    With no settings it drafts with `Ngram` and `Recycle`, and with the draft model if there is
    one. Otherwise a target of over 2 GB on a CPU drafts for itself too, if memory allows. It tunes
    the tree's size to the device. None of that changes a token.

    Args:
        model: a hub name, `name@revision`, a folder, or any `jspec.models.Model`.
        draft_model_uri: a smaller model with any tokenizer, given in any of those ways,
            or a draft head: its name, its folder, or one from `jspec.heads`. By default the
            checkpoint's own MTP layer, if it has one.
        k: drafts in the first step, from 1 to 32. Giving `k` or `scheduler` means a chain from
            the draft model or head; the other is then 5 or 2.
        scheduler: how k changes; see `jspec.schedules.Schedule`. 0 keeps it fixed.
        generation_kw_args: the three settings above, as a dict.
        drafter: "auto"; "self", for a 4-bit copy of the target in place of a draft model; None for
            plain decoding; or one of `jspec.drafters`.
        quantize_draft: whether a CPU runs the draft model in 8 bits; "int4" makes that 4. By
            default it does where that is faster and can't change a seed's tokens. False also keeps
            a target from drafting for itself unasked.
        tokenizer: a name, a folder, or an object with `encode` and `decode`. Needed for a `Model`.
        dtype: as in `jspec.models.load`.
        compute_dtype: as in `jspec.models.load`.
        adapter: as in `jspec.models.load`. If it has a tokenizer, that one is used.
        tune: False fixes the tree's size, and drafts from the first step.
        batch_size: the most prompts decoded together: 8 on a CPU and 64 elsewhere by default, for
            each replica.
        revision: as in `jspec.models.load`.
        mesh: as in `jspec.models.load`. Each place along its data axes is a replica, with an equal
            share of `batch_size` and of the bounds on memory.
        backend: as in `jspec.verify`. "auto" also uses the kernels for a CPU or a TPU, and
            "interpret-tpu" runs the latter on a CPU.
        prefix_bytes: the most memory for the cache of text that later prompts may begin with; 0
            keeps none. By default a quarter of the weights' size or 256 MiB, and more if
            conversations come back for what it has evicted.
        history_bytes: the most main memory for prompts' earlier outputs, which draft for later
            calls with the same prompt. By default 256 MiB, or none if `prefix_bytes` is 0.
        compile_cache: where compiled programs are kept between processes. True is
            `~/.cache/jspec`, unless JAX's own cache has been given a folder or turned off.
        generation_config: whether calls take the sampling settings that they leave out from the
            checkpoint's generation_config.json, as in transformers. A call can say so too.
        kv_cache_bytes: the most memory for the KV cache's pages, which hold cached prefixes too. By
            default 80 to 85% of what the device has free, for as long as there are requests, and
            half of that for a model of your own. Recurrent states and dense caches come on top.
        quantize: as in `jspec.models.load`, for the target. It changes what the model says.
        seed: calls that have no seed draw theirs from this one, so that a whole program repeats.
            None is fresh entropy.
        pass_tokens: the tokens in each pass of the model, from any requests. By default about what
            the device scores for the price of one. A larger tree is cut to fit.
        draft_tokenizer: as `tokenizer`, for the draft model. By default its checkpoint's, and for a
            `Model` the target's.
        mesh_axes: as in `jspec.models.load`.
        adapter_slots: how many adapters to keep room for from the start. `set_adapter` makes more
            room when it must, and only then does a call compile again.
        adapter_rank: the highest rank that fits those slots.

    Attributes:
        tokenizer: the tokenizer.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | Model,
        *,
        draft_model_uri: "str | os.PathLike[str] | Model | heads.Head | None" = None,
        k: int | None = None,
        scheduler: float | None = None,
        generation_kw_args: Mapping[str, Any] | None = None,
        drafter: Drafter | Literal["auto", "self"] | None = "auto",
        quantize_draft: QuantizeDraft = None,
        tokenizer: str | os.PathLike[str] | tokenizers.Tokenizer | None = None,
        dtype: DTypeLike | None = None,
        compute_dtype: DTypeLike | None = None,
        adapter: str | os.PathLike[str] | None = None,
        tune: bool = True,
        batch_size: int | None = None,
        revision: str | None = None,
        mesh: Mesh | None = None,
        backend: str = "auto",
        prefix_bytes: int | None = None,
        history_bytes: int | None = None,
        compile_cache: bool | str | os.PathLike[str] = True,
        generation_config: bool = False,
        kv_cache_bytes: int | None = None,
        quantize: Kind | None = None,
        seed: Seed = None,
        pass_tokens: int | None = None,
        draft_tokenizer: str | os.PathLike[str] | tokenizers.Tokenizer | None = None,
        mesh_axes: Mapping[str, str] | None = None,
        adapter_slots: int = 0,
        adapter_rank: int = 16,
    ) -> None:
        _fork.require_threads()
        uri, schedule = read_settings(
            generation_kw_args, drafter, draft_model_uri=draft_model_uri, k=k, scheduler=scheduler
        )
        check_quantize_draft(quantize_draft)
        if quantize is not None:
            check_kind("quantize", quantize)
        settings = engine_settings(
            batch_size=batch_size,
            backend=backend,
            pass_tokens=pass_tokens,
            prefix_bytes=prefix_bytes,
            kv_cache_bytes=kv_cache_bytes,
            history_bytes=history_bytes,
            adapter_slots=adapter_slots,
            adapter_rank=adapter_rank,
        )
        program_folder, packs = _disk_cache.folder_for(compile_cache), backend == "auto"

        loader = Loader(
            model,
            uri,
            revision=revision,
            adapter=adapter,
            dtype=dtype,
            compute_dtype=compute_dtype,
            mesh=mesh,
            mesh_axes=mesh_axes,
            packs=packs,
        )
        takes_built_in = uri is None and isinstance(drafter, str) and drafter != SELF
        if schedule and takes_built_in and not (loader.source and holds_mtp(loader.source)):
            raise ValueError(
                "k and scheduler set a chain from a draft model: give draft_model_uri too"
            )
        target = loader.target(quantize)
        if settings.adapter_room.slots:
            sites_of(target)  # which refuses a model that takes no adapters
        self.tokenizer: HfTokenizer = loader.tokenizer(tokenizer)
        draft = loader.draft(target, self.tokenizer, draft_tokenizer)
        if takes_built_in:
            draft = loader.built_in_head(target, is_needed=bool(schedule))
        self._sources, self._draft_source = (loader.source, loader.adapter), draft.source

        speculation = speculation_of(target, drafter, draft, uri, schedule, bool(tune))
        weights = Weights(target, speculation, packs, quantize_draft)
        if batch_size is None:
            settings = settings._replace(
                batch_size=settings.batch_size * len(replica_meshes(target))
            )
        self._client = EngineClient(weights, Replicas(weights.current(), settings, program_folder))
        self._seeds = SeedStream(seed, _mesh.spans_processes(target))
        self._poor_drafts, self._ban_maker = PoorDrafts(), BanMaker()
        self._generation_config = bool(generation_config)

    @property
    def model(self) -> Model:
        """The target. On a CPU, asking for it makes a float32 copy of the narrow weights."""
        with self._client.lock:
            return self._client.weights.target

    @property
    def info(self) -> ModelInfo:
        """The target's name and limits. Unlike `model`, it copies nothing."""
        return info_of(self._target)

    @property
    def sampling_defaults(self) -> dict[str, Any]:
        """The settings that a call with a temperature takes from `generation_config`, if any."""
        return sampling_defaults(self._target, samples=True) if self._generation_config else {}

    @property
    def speculative_sampling(self) -> Speculation | None:
        """The set-up in use: `drafter`, `draft_model_uri`, `k`, `scheduler` and `tune`.

        None for plain decoding.
        """
        with self._client.lock:
            return self._client.weights.speculation

    def set_params(
        self,
        params: Params,
        version: int | None = None,
        *,
        head: Params = None,
        keep_kv_cache: bool = False,
    ) -> None:
        """Gives the target new weights, as `jspec.models.with_params` does. Compiles nothing.

        It waits for the step that is under way. Running requests keep their text, are prefilled
        again, and go on under the new weights; see `Completion.weight_versions`.

        Args:
            params: the target's, in a form that `with_params` takes, such as a dict of any of the
                checkpoint's own tensors. Or a folder: a checkpoint, or just safetensors files.
            version: what `weight_versions` is to say of them; by default one more than the last.
            head: new weights for the draft head too, as `with_params` takes them.
            keep_kv_cache: whether running requests go on from the keys and values that the old
                weights gave, with no prefill. Their tokens then follow neither set exactly.

        Raises:
            ValueError: if they hold NaN or infinity, were donated, or are quantised otherwise than
                the model. The old weights then stay.
        """
        if version is not None:
            version = _checks.count("version", version, 0, 2**63)
        if isinstance(params, str | os.PathLike):
            params = read_params(params, self._target)
        self._client.set_params(params, head, version, bool(keep_kv_cache))

    @property
    def adapters(self) -> tuple[str, ...]:
        """The names from `set_adapter`."""
        return tuple(self._client.weights.adapters.by_name)

    def set_adapter(
        self,
        name: str,
        adapter: Adapter | str | os.PathLike[str],
        version: int | None = None,
        *,
        keep_kv_cache: bool = False,
        default: bool = False,
    ) -> None:
        """Adds or replaces a LoRA adapter, which calls then choose with `adapter=name`.

        It copies the adapter, and no weight of the model. Only the requests that use it notice,
        as they would `set_params`.

        Args:
            name: any text.
            adapter: an `Adapter`, or what `jspec.models.load_adapter` reads.
            version: what `weight_versions` is to say under it: by default 0, and then one more.
            keep_kv_cache: as in `set_params`.
            default: whether from now on it also serves calls that give no `adapter`.

        Raises:
            ValueError: if it is for another model, or holds NaN or infinity. Nothing then changes.
        """
        if not (isinstance(name, str) and name):
            raise ValueError(f"an adapter's name must be text, not empty; got {name!r:.60}")
        if version is not None:
            version = _checks.count("version", version, 0, 2**63)
        target = self._target
        weights = checked_copy(
            models.load_adapter(adapter, target) if is_uri(adapter) else adapter, target
        )
        settings = version, bool(keep_kv_cache), bool(default)
        self._client.change_adapters(lambda old: old.with_one(name, weights, *settings))

    def remove_adapter(self, name: str) -> None:
        """New calls can't use it. Unfinished requests keep it until they end."""
        self._client.change_adapters(lambda old: old.without(name))

    def pause(self, *, free_memory: bool = False) -> None:
        """Waits for the step that is under way. No other runs until `resume`, and requests wait.

        Args:
            free_memory: also frees the KV cache. Running requests are then prefilled again.
        """
        self._client.loop.wait(self._client.engine.pause(bool(free_memory)))

    def resume(self) -> None:
        """Ends a `pause`."""
        self._client.resume()

    def stats(self) -> EngineStats:
        """What the engine is doing. It doesn't wait for a step."""
        return self._client.engine.stats()

    def timed_steps(self, waits: bool = False) -> contextlib.AbstractContextManager[StepTimer]:
        """Times the steps inside a `with`, as `jspec bench` does, on the first replica.

        The drafters first forget all earlier answers. The timer has the decoding `steps` and their
        `seconds`, and a `clock` that stands still during compiling.

        Args:
            waits: whether to wait for each program, so that its time can be told apart.
        """
        return self._client.engine.worker.timed_steps(waits)

    def close(self) -> None:
        """Cancels every request, frees the KV cache, and waits for its threads to end.

        It can be used again afterwards.
        """
        self._client.engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def sibling(self, **settings: Any) -> "LLM":
        """A new `LLM` with these `settings`, which shares this one's target and tokenizer.

        Unlike `LLM(llm.model)`, it copies no weights. Neither sees the other's `set_params`.
        """
        return LLM(self._target, tokenizer=self.tokenizer, **settings)

    def files_digest(self, with_draft: bool = False) -> str:
        """A hash of the files that the target was loaded from, and perhaps the draft's too.

        A job can check by it that it resumes with the same model. It reads a local folder again.
        """
        return digest(*filter(None, (*self._sources, self._draft_source if with_draft else None)))

    def save(self, folder: str | os.PathLike[str], *, dtype: DTypeLike | None = None) -> None:
        """Writes the target and its tokenizer, as `jspec.models.save` does.

        A default adapter is merged in.
        """
        target: Any = self._target
        adapters = self._client.weights.adapters
        if adapters.default is not None:
            target = models.with_adapter(target, adapters.find(adapters.default).weights)
            target.config = dataclasses.replace(target.config, has_adapter=True)
        models.save(target, folder, dtype=dtype, tokenizer=self.tokenizer)

    @overload
    def submit(
        self, prompt: Prompt, max_new_tokens: PerPrompt = ..., **settings: Unpack[OneSample]
    ) -> RequestHandle[Completion]: ...
    @overload
    def submit(
        self, prompt: Prompt, max_new_tokens: PerPrompt = ..., **settings: Unpack[NSamples]
    ) -> RequestHandle[list[Completion]]: ...
    def submit(
        self, prompt: Prompt, max_new_tokens: PerPrompt = 128, *, seed: Seed = None, **settings: Any
    ) -> RequestHandle[Any]:
        """Starts on one prompt, and returns at once. It joins the running batch within a few steps.

        Arguments are those of `generate`. A bad prompt or setting raises here.

        Returns:
            A `RequestHandle`, to wait for, await, iterate over or cancel.
        """
        prompts, _ = split(prompt)
        if len(prompts) != 1:
            raise ValueError("submit takes one prompt, not empty: submit each, or use generate")
        return self._completer(1, max_new_tokens, seed=seed, **settings).submit(prompts[0])

    @overload
    def generate(
        self, prompt: OnePrompt, max_new_tokens: PerPrompt = ..., **settings: Unpack[OneSample]
    ) -> Completion: ...
    @overload
    def generate(
        self, prompt: OnePrompt, max_new_tokens: PerPrompt = ..., **settings: Unpack[NSamples]
    ) -> list[Completion]: ...
    @overload
    def generate(
        self, prompt: Tokenized, max_new_tokens: PerPrompt = ..., **settings: Unpack[AnySamples]
    ) -> Any: ...
    @overload
    def generate(
        self, prompt: Prompts, max_new_tokens: PerPrompt = ..., **settings: Unpack[OneSample]
    ) -> list[Completion]: ...
    @overload
    def generate(
        self, prompt: Prompts, max_new_tokens: PerPrompt = ..., **settings: Unpack[NSamples]
    ) -> list[list[Completion]]: ...
    def generate(
        self,
        prompt: Prompt | Prompts,
        max_new_tokens: PerPrompt = 128,
        *,
        alignment: float = 1.0,
        temperature: PerPrompt = GREEDY,
        seed: Seed = None,
        stop: Stop = (),
        **settings: Any,
    ) -> Any:
        """Continues a prompt, or each of a list of prompts.

        `max_new_tokens`, `seed`, the sampling settings, `eos_ids`, `logit_bias`, `regex`,
        `json_schema`, `grammar`, `thinking_token_budget`, `chat_template_kwargs`, `cache_salt` and
        `adapter` may be lists, with a value for each prompt.

        Args:
            prompt: text, token ids, chat messages or what a tokenizer returns, or any sequence of
                those. A last message from the assistant is continued.
            max_new_tokens: the most tokens to add.
            alignment: 1 gives exactly the target's tokens. Lower values, down to 0, keep more
                drafts and are lossy; see `jspec.rules.Aligned`.
            temperature: 0 is greedy.
            seed: an integer or a `jax.random.key`. One seed is folded with each prompt's index.
                With one for each prompt, a result doesn't depend on order or neighbours. By
                default each call draws its own, which the result gives as its `seed`.
            stop: strings that end the text, or a list of such lists with one for each prompt.
            **settings: the other fields of `jspec.Sampling`; `eos_ids`, `rule`, `processors`,
                `logprobs` and `top_logprobs` as in `jspec.generate`; `logit_bias`, a dict of token
                ids and what to add to their logits; `regex`, `json_schema` or `grammar`, which the
                answer must match; `bad_words` and `allowed_token_ids`, which forbid tokens;
                `thinking_token_budget`, after which a thought is closed; `new_end_condition`, which
                makes for each sample a function that is given its tokens in turn, and returns True
                to end it; `n`, to get a list of n samples for each prompt from one prefill;
                `progress`, which by default shows a bar for several prompts on a terminal;
                `chat_template_kwargs`, such as `tools` or `enable_thinking`, for the chat template;
                `skip_special_tokens=False` to keep those in the text; `generation_config` as in
                `LLM`; `cache_salt`, a string that keeps the prompt from sharing cached text with
                any that has another; `adapter`, a name from `set_adapter`, or None for the base
                model; `on_error="return"`, to get the finish reason "error" for a prompt that
                fails, in place of an exception; `draft_trees=True`, to get each step's tree with
                the result; `return_routed_experts=True`, to get a mixture's routes;
                `kept_tokens=N`, to get the tokens that the filters left, where N or fewer were.

        Returns:
            A `Completion`, or a list of them in the prompts' order.

        Raises:
            GenerationError: if any prompt failed, once the others have finished. A prompt that is
                alone and can't be run raises the cause itself, such as a `ValueError`.
        """
        fixed = {"alignment": alignment, "temperature": temperature, "seed": seed, "stop": stop}
        return self._generate(prompt, max_new_tokens, fixed | settings, FAILED)

    @overload
    def complete(
        self, prompt: OnePrompt, max_new_tokens: PerPrompt = ..., **settings: Unpack[OneSample]
    ) -> list[int]: ...
    @overload
    def complete(
        self, prompt: OnePrompt, max_new_tokens: PerPrompt = ..., **settings: Unpack[NSamples]
    ) -> list[list[int]]: ...
    @overload
    def complete(
        self, prompt: Tokenized, max_new_tokens: PerPrompt = ..., **settings: Unpack[AnySamples]
    ) -> Any: ...
    @overload
    def complete(
        self, prompt: Prompts, max_new_tokens: PerPrompt = ..., **settings: Unpack[OneSample]
    ) -> list[list[int]]: ...
    @overload
    def complete(
        self, prompt: Prompts, max_new_tokens: PerPrompt = ..., **settings: Unpack[NSamples]
    ) -> list[list[list[int]]]: ...
    def complete(
        self,
        prompt: Prompt | Prompts,
        max_new_tokens: PerPrompt = 128,
        *,
        alignment: float = 1.0,
        temperature: PerPrompt = GREEDY,
        seed: Seed = None,
        stop: Stop = (),
        **settings: Any,
    ) -> Any:
        """Like `generate`, but each result is only its list of new token ids.

        Ids can't show that `close` has cut them short, so that raises a `GenerationError` too.
        """

        def ids(result: Any) -> Any:
            return list(map(ids, result)) if isinstance(result, list) else result.token_ids

        fixed = {"alignment": alignment, "temperature": temperature, "seed": seed, "stop": stop}
        return ids(self._generate(prompt, max_new_tokens, fixed | settings, CUT_SHORT))

    def stream(
        self,
        prompt: Prompt,
        max_new_tokens: PerPrompt = 128,
        *,
        alignment: float = 1.0,
        temperature: PerPrompt = GREEDY,
        seed: Seed = None,
        stop: Stop = (),
        **settings: Unpack[MoreSettings],
    ) -> Generator[str, None, Completion]:
        """Yields the text of `generate` for one prompt, piece by piece.

        The generator's return value is the `Completion`. Dropping it cancels the request. A failure
        raises after the text so far.
        """
        prompts, _ = split(prompt)
        if len(prompts) != 1 or settings.get("n") is not None:
            raise ValueError("stream takes one prompt, not empty, and no n: use generate for more")
        fixed = {"alignment": alignment, "temperature": temperature, "seed": seed, "stop": stop}
        return self._completer(1, max_new_tokens, **fixed, **settings).stream(prompts[0])

    @overload
    def as_completed(
        self,
        prompts: Prompts,
        max_new_tokens: PerPrompt = ...,
        *,
        skip: Collection[int] = ...,
        **settings: Unpack[OneSample],
    ) -> Iterator[tuple[int, Completion]]: ...
    @overload
    def as_completed(
        self,
        prompts: Prompts,
        max_new_tokens: PerPrompt = ...,
        *,
        skip: Collection[int] = ...,
        **settings: Unpack[NSamples],
    ) -> Iterator[tuple[int, list[Completion]]]: ...
    def as_completed(
        self,
        prompts: Prompts,
        max_new_tokens: PerPrompt = 128,
        *,
        skip: Collection[int] = (),
        **settings: Any,
    ) -> Iterator[tuple[int, Any]]:
        """Yields `(index, result)` for each of a list of prompts as soon as it has finished.

        Arguments and results are those of `generate`. Leaving out the indices in `skip` changes
        no other result, so an interrupted job can resume with its `seed`. Prompts that fail are not
        yielded, but raise a `GenerationError` at the end, unless `on_error="return"`.
        """
        listed, alone = split(prompts)
        if alone:
            raise ValueError("as_completed takes a list of prompts")
        return self._completer(len(listed), max_new_tokens, **settings).as_completed(
            listed, set(skip)
        )

    @overload
    def score(
        self,
        prompt: OnePrompt,
        continuation: str | Sequence[int],
        **settings: Unpack[ScoreSettings],
    ) -> Score: ...
    @overload
    def score(
        self, prompt: Tokenized, continuation: Prompt | Prompts, **settings: Unpack[ScoreSettings]
    ) -> Any: ...
    @overload
    def score(
        self, prompt: OnePrompt, continuation: Tokenized, **settings: Unpack[ScoreSettings]
    ) -> Any: ...
    @overload
    def score(
        self,
        prompt: OnePrompt | Prompts,
        continuation: Prompt | Prompts,
        **settings: Unpack[ScoreSettings],
    ) -> list[Score]: ...
    def score(
        self,
        prompt: Prompt | Prompts,
        continuation: Prompt | Prompts,
        *,
        progress: bool | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        top_logprobs: int = 0,
        cache_salt: str | None = None,
        adapter: str | Sequence[str | None] | EllipsisType | None = ...,
        temperature: float = 1.0,
        top_tokens: int = 0,
    ) -> Any:
        """The log-probability of a continuation. A shared prefix is prefilled once.

        Either argument may be a list. Two lists are paired, and a single value goes with each item
        of the other. The two parts of a text are tokenized together, and scored from where those
        tokens part from the prompt's own, less its last whitespace.

        Args:
            prompt: as in `generate`. If it is empty, the tokenizer's start token stands for it.
            continuation: text, token ids, or what a tokenizer returns.
            progress: as in `generate`.
            chat_template_kwargs: as in `generate`.
            top_logprobs: also gives this many of the likeliest tokens at each place.
            cache_salt: as in `generate`, for all the pairs.
            adapter: as in `generate`; a list has one for each pair.
            temperature: divides the logits, as for "tempered" logprobs; 0 counts as 1.
            top_tokens: as `top_logprobs`, but as two arrays, for distillation.

        Returns:
            A `Score`, or a list of them. A bad pair raises before any work.

        Raises:
            GenerationError: if the model's logits were not finite for some pair.
        """
        given = chat_template_kwargs, top_logprobs, cache_salt, adapter, temperature, top_tokens
        scoring = score_call(self._client, self.tokenizer, prompt, continuation, *given)
        results = scores(self._client, scoring, progress)
        return results[0] if scoring.is_alone else results

    def submit_score(
        self, prompt: Prompt, continuation: Prompt, **settings: Unpack[PairSettings]
    ) -> ScoreHandle:
        """Starts on one pair, and returns at once. Arguments are those of `score`."""
        scoring = score_call(self._client, self.tokenizer, prompt, continuation, **settings)
        if len(scoring.pairs) != 1:
            raise ValueError("submit_score takes one pair: submit each, or use score")
        return ScoreHandle(self._client, scoring)

    def warmup(self, prompts: int = 1, length: int = 256, **settings: Unpack[CallSettings]) -> None:
        """Compiles the programs for calls with these settings or with none, the drafter's too.

        Args:
            prompts: makes no difference, since any number of prompts share the same programs.
            length: matters only for a model or drafter of your own: the most tokens in a prompt
                and its output together.
            **settings: those of the calls that need other programs, such as `logprobs` or `regex`.
        """
        settings["seed"] = 0  # so that it changes no seed that later calls draw
        self._completer(1, _checks.count("length", length) - 1, **settings).warm_up()

    def _generate(
        self, prompt: object, budget: PerPrompt, settings: dict[str, Any], failures: Collection[str]
    ) -> Any:
        """`failures` are the finish reasons that raise."""
        prompts, alone = split(prompt)
        return self._completer(len(prompts), budget, **settings).generate(prompts, alone, failures)

    @property
    def _target(self) -> Model:
        """As the engine runs it, with no wide copy."""
        return self._client.models().target

    def _completer(self, count: int, max_new_tokens: PerPrompt, **settings: Any) -> Completer:
        defaults = None
        if settings.pop("generation_config", self._generation_config):
            has_temperature = settings.get("temperature", GREEDY) is not GREEDY
            defaults = sampling_defaults(self._target, has_temperature)
        adapters = self._client.weights.adapters
        call = Call(count, max_new_tokens, defaults, self._seeds.draw, adapters, **settings)
        return Completer(self._client, self.tokenizer, call, self._poor_drafts, self._ban_maker)
