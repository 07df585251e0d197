"""jspec as the model "jspec" of lm-evaluation-harness. Importing this module registers it.

`python -m jspec.integrations.lm_eval` is the harness's own command, with that model known.
"""

import itertools
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import lm_eval.models  # noqa: F401, since the harness registers its own only while it has none
import numpy as np
from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models import utils as model_utils
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from jspec._internal._types import HfTokenizer
from jspec.integrations.lm_eval_arguments import llm_settings
from jspec.llm import LLM
from jspec.llm.pairs import split_at_shared, start_token
from jspec.sampling import SAMPLING_SETTINGS
from jspec.text import chat
from jspec.text.progress import progress_bar
from jspec.text.prompts import all_text
from jspec.text.tokenizer import special_tokens_in

_USUAL_CONTEXT, _USUAL_BUDGET = 2048, 256  # the harness's, for a model or a task that names none


@register_model("jspec")
class JspecLM(TemplateLM):
    """Tokenizes, truncates and cuts answers as the harness's `hf` model does.

    Args:
        pretrained: what `LLM` takes as its model, or an `LLM`.
        batch_size: the rows. 1 is the harness's default, so like "auto" it leaves them to jspec.
        max_batch_size: the rows, if `batch_size` leaves them open.
        device: ignored, since the harness always names one of PyTorch's.
        trust_remote_code: ignored, since a checkpoint's code never runs.
        max_length: a shorter context than the model's.
        add_bos_token: whether a text gets a start token; by default the tokenizer decides.
        prefix_token_id: what a text with no context follows.
        think_end_token: an answer is what follows the last of this text or token id.
        enable_thinking: for the chat template.
        chat_template_args: more keywords for it.
        seed: for tasks that sample. By default each call draws one from NumPy's generator, which
            the harness's own `--seed` sets.
        generation_config: whether the checkpoint's own sampling settings fill in for the task's.
        **settings: for `LLM`, such as `draft_model_uri`, `adapter` and `dtype`. The other
            arguments of `hf` act as they do there, or are refused.
    """

    def __init__(
        self,
        pretrained: Any,
        *,
        batch_size: int | str = 1,
        max_batch_size: int | None = None,
        device: str | None = None,
        trust_remote_code: bool = False,
        max_length: int | None = None,
        add_bos_token: bool | None = None,
        prefix_token_id: int | None = None,
        think_end_token: str | int | None = None,
        enable_thinking: bool | None = None,
        chat_template_args: Mapping[str, Any] | None = None,
        seed: int | None = None,
        generation_config: bool = True,
        **settings: Any,
    ) -> None:
        super().__init__()
        if not isinstance(think_end_token, str | int | None):
            raise TypeError(f"think_end_token must be text or an id, got {think_end_token!r}")
        if isinstance(think_end_token, str) and think_end_token.isdecimal():
            think_end_token = int(think_end_token)
        think_end_token = None if think_end_token == "" else think_end_token
        if enable_thinking and think_end_token is None:
            raise ValueError("enable_thinking needs think_end_token, to find the answer by")
        settings = llm_settings(pretrained, settings)
        if isinstance(pretrained, LLM) and settings:
            raise ValueError(f"{min(settings)} has no effect on an LLM that is made already")
        is_open = str(batch_size) == "1" or str(batch_size).startswith("auto")
        settings["batch_size"] = max_batch_size if is_open else int(batch_size)
        self.llm = pretrained if isinstance(pretrained, LLM) else LLM(pretrained, **settings)
        self.tokenizer: HfTokenizer = self.llm.tokenizer
        limits = [limit for limit in (max_length, self.llm.info.max_length) if limit]
        self.max_length = min(limits, default=_USUAL_CONTEXT)
        if max_length and max_length > self.max_length:
            message = f"max_length is {self.max_length}, the model's context, not {max_length}"
            warnings.warn(message, stacklevel=2)
        self._prefix = start_token(self.tokenizer) if prefix_token_id is None else prefix_token_id
        self._add_bos, self._think_end, self._seed = add_bos_token, think_end_token, seed
        thinking = {} if enable_thinking is None else {"enable_thinking": enable_thinking}
        self._template_args = {**(chat_template_args or {}), **thinking}
        self._generation_config = generation_config

    @property
    def eot_token_id(self) -> int:
        return self.tokenizer.eos_token_id

    @property
    def prefix_token_id(self) -> Any:
        return self._prefix

    @property
    def tokenizer_name(self) -> str:
        return self.tokenizer.name_or_path.replace("/", "__")

    def tok_encode(
        self, string: str, add_special_tokens: bool | None = None, **_: object
    ) -> list[int]:
        if add_special_tokens is None:
            has_start = string.startswith(self.tokenizer.decode(self._prefix))
            add_special_tokens = self._add_bos is not False and not has_start
        ids = self.tokenizer.encode(string, add_special_tokens=add_special_tokens, verbose=False)
        start = self.tokenizer.bos_token_id
        if add_special_tokens and self._add_bos and start is not None:
            return ids if ids[:1] == [start] else [start, *ids]  # some tokenizers add none
        return ids

    def _encode_pair(self, context: str, continuation: str) -> tuple[list[int], list[int]]:
        """As `LLM.score` splits them. The harness would skip a token that spans the join."""
        alone, whole = (
            self.tok_encode(text) for text in (context.rstrip(), context + continuation)
        )
        first, rest = split_at_shared(np.array(alone, int), np.array(whole, int))
        return first.tolist() or [self._prefix], rest.tolist()

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        ending = {
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": not add_generation_prompt,
        }
        return chat.render(self.tokenizer, chat_history, ending | self._template_args)

    def loglikelihood(
        self, requests: list[Instance], disable_tqdm: bool = False
    ) -> list[tuple[float, bool]]:
        if self._template_args.get("enable_thinking"):
            raise ValueError(
                "with enable_thinking, choices would be scored inside a thought: "
                "turn it off for this task, or use one that generates"
            )
        return super().loglikelihood(requests, disable_tqdm=disable_tqdm)

    def _loglikelihood_tokens(
        self,
        requests: Sequence[tuple[Any, list[int], list[int]]],
        disable_tqdm: bool = False,
        **_: object,
    ) -> list[tuple[float, bool]]:
        """The last token of a continuation is never read, so it needs no room in the context."""
        if too_long := [len(rest) for *_, rest in requests if len(rest) > self.max_length]:
            raise ValueError(
                f"a continuation has {too_long[0]} tokens; max_length is {self.max_length}"
            )
        if unscored := [texts[1] for texts, _, rest in requests if texts and texts[1] and not rest]:
            raise ValueError(f"the continuation {unscored[0]!r:.60} leaves no token to score")
        rooms = [self.max_length + 1 - len(rest) for *_, rest in requests]
        prompts = self._fitted([first for _, first, _ in requests], rooms)
        continuations = [all_text(rest) for *_, rest in requests]
        scores = self.llm.score(prompts, continuations, progress=not disable_tqdm)
        results = [(score.total, score.is_greedy) for score in scores]
        for (texts, *_ids), result in zip(requests, results, strict=True):
            if texts is not None:
                self.cache_hook.add_partial("loglikelihood", texts, result)
        return results

    def loglikelihood_rolling(
        self, requests: list[Instance], disable_tqdm: bool = False
    ) -> list[float]:
        def windows(text: str) -> list[Any]:
            each = get_rolling_token_windows(
                self.tok_encode(text), self._prefix, self.max_length, 1
            )
            return [(None, *make_disjoint_window(window)) for window in each]

        by_request = [windows(*request.args) for request in requests]
        scores = iter(self._loglikelihood_tokens([*itertools.chain(*by_request)], disable_tqdm))
        totals = [sum(next(scores)[0] for _ in own) for own in by_request]
        for request, total in zip(requests, totals, strict=True):
            self.cache_hook.add_partial("loglikelihood_rolling", request.args, total)
        return totals

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[str]:
        """All in one call, since each prompt may have settings of its own."""
        if not requests:
            return []
        each = [self._generation(*request.args) for request in requests]
        settings: dict[str, Any] = {
            name: [own.get(name) for own in each] for name in set().union(*each)
        }
        rooms = [self.max_length - budget for budget in settings["max_new_tokens"]]
        settings["prompts"] = self._fitted(settings["prompts"], rooms)
        stops = settings["stop"]
        if self._think_end is not None:  # text in a thought must stop nothing
            special = set(self.tokenizer.all_special_tokens)
            settings["stop"] = [[stop for stop in own if stop in special] for own in stops]
        seed = np.random.randint(2**32, dtype=np.int64) if self._seed is None else self._seed
        settings |= {"seed": seed, "generation_config": self._generation_config}
        results = self.llm.as_completed(**settings, progress=False)
        answers = [""] * len(requests)
        with progress_bar(len(requests), "request", not disable_tqdm) as bar:
            for index, result in results:
                if result.finish_reason == "cancelled":
                    raise RuntimeError(f"request {index} was cut short, since the LLM was closed")
                answers[index] = self._answer(result.token_ids, stops[index])
                self.cache_hook.add_partial("generate_until", requests[index].args, answers[index])
                bar.update()
        return answers

    def _fitted(self, contexts: list[list[int]], rooms: list[int]) -> list[dict[str, np.ndarray]]:
        """Each context's last tokens, as many as it has room for."""
        pairs = list(zip(contexts, rooms, strict=True))
        if cuts := [len(context) - room for context, room in pairs if len(context) > room]:
            warnings.warn(
                f"{len(cuts)} of {len(contexts)} contexts were truncated to fit max_length of "
                f"{self.max_length}, and lost up to {max(cuts)} tokens from their start",
                stacklevel=1,
            )
        return [all_text(context[-room:]) for context, room in pairs]

    def _answer(self, ids: list[int], stops: list[str]) -> str:
        """The end of a thought is looked for while special tokens still show."""
        marker = self._think_end
        if marker is None:
            text = self.tokenizer.decode(ids, skip_special_tokens=True)
            return model_utils.postprocess_generated_text(text, stops, None)
        if isinstance(marker, int):
            start = max((n + 1 for n, token in enumerate(ids) if token == marker), default=0)
            text = self.tokenizer.decode(ids[start:])
        else:
            text = self.tokenizer.decode(ids).split(marker)[-1]
        text = model_utils.postprocess_generated_text(text.lstrip(), stops, None)
        for index, special in special_tokens_in(self.tokenizer, [text]).items():
            text = text.replace(special, "") if index in ids else text
        return model_utils.postprocess_generated_text(text.lstrip(), stops, None)

    def _generation(self, context: str, task_settings: dict[str, Any]) -> dict[str, Any]:
        """One request's arguments for `as_completed`."""
        given = dict(model_utils.normalize_gen_kwargs(task_settings, _USUAL_BUDGET))
        budget, until = given.pop("max_gen_toks"), given.pop("until")
        del given["do_sample"]  # which the temperature now tells
        if given.get("num_beams") == 1:
            del given["num_beams"]
        if unknown := given.keys() - set(SAMPLING_SETTINGS):
            raise ValueError(f"jspec doesn't support {min(unknown)} in a task's generation_kwargs")
        if budget >= self.max_length:
            raise ValueError(
                f"max_gen_toks of {budget} leaves no room in max_length of {self.max_length}"
            )
        has_start = model_utils.has_bos_prefix(context, self.tokenizer.bos_token)
        ids = self.tok_encode(context, self._add_bos is not False and not has_start)
        stops = [stop for stop in (*until, self.tokenizer.eos_token) if stop]
        return {
            "prompts": ids or [self.prefix_token_id],
            "max_new_tokens": budget,
            "stop": stops,
            "temperature": 0,
            **given,
        }


if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    cli_evaluate()
