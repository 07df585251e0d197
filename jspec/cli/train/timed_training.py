"""Shares the time out between writing answers, learning from them, and checking the head."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jspec import heads
from jspec._internal import _device
from jspec.cli.train import held_out
from jspec.cli.train.work_folder import WorkFolder
from jspec.heads.head import Head
from jspec.heads.targets import usual_taps
from jspec.heads.training.trainer import Trainer, longest_text
from jspec.llm.answers import AnswerWriter
from jspec.llm.call import Call
from jspec.models.inputs import FINAL
from jspec.models.protocol import TappedModel

_TEMPERATURES = (0.0, 0.7)  # of the answers, in turn, since a head must serve both
_ANSWERS_A_ROW = 16  # in one batch, which takes its shortest prompts first
_CHUNKS_AT_ONCE = 128  # of the prompts that fill the rows; time is checked only after those
_TEXTS = 8  # in a step; with fewer, a CPU spends a third of it on the weights alone
_FEW_ANSWERS = 200
_VOCABULARY_SAMPLE = 20_000  # answers
_HELD_OUT_SHARE = 8  # at most one prompt in this many
_NOTE_SECONDS = 30  # between lines of progress
_CHECKPOINT_SHARE, _CHECKING_SHARE = 0.02, 0.05  # of the time, at most


@dataclasses.dataclass(frozen=True)
class Recipe:
    kind: str
    seconds: float
    max_new_tokens: int
    eos_ids: Sequence[int]
    batch_size: int  # while writing
    seed: int = 0
    writing_share: float = 0.45  # of the time


class PromptSplit(NamedTuple):
    held_out: Sequence[np.ndarray]
    answered: Sequence[np.ndarray]

    @classmethod
    def split(cls, prompts: Sequence[np.ndarray]) -> "PromptSplit":
        distinct = list({prompt.tobytes(): prompt for prompt in prompts}.values())
        if len(distinct) < 2:
            raise ValueError("training needs at least two different prompts, one to hold out")
        count = min(_device.plan().head_batch, -(-len(distinct) // _HELD_OUT_SHARE))
        return cls(distinct[:count], distinct[count:])


class TimedTraining:
    """Each phase resumes from the state in `work`."""

    def __init__(
        self,
        target: TappedModel,
        prompts: PromptSplit,
        recipe: Recipe,
        work: WorkFolder,
        say: Callable[[str], None],
    ) -> None:
        self._target, self._recipe, self._work, self._say = target, recipe, work, say
        self._last_note = work.seconds
        self._held_out, self._prompts = prompts

    def write_answers(self) -> None:
        work, recipe, record = self._work, self._recipe, self._work.record
        if record.training_began is not None:
            return
        taps = (*usual_taps(self._target.layer_count), FINAL)
        usual_length = np.mean([len(prompt) for prompt in self._prompts])
        rows = math.ceil(_CHUNKS_AT_ONCE * _device.plan().prefill_chunk / usual_length)
        rows = min(rows, recipe.batch_size)
        writer, tokens = AnswerWriter(self._target, taps, rows, recipe.eos_ids), 0
        began = record.writing_began = record.writing_began or work.seconds
        end = began + recipe.writing_share * (recipe.seconds - began)

        def goes_on(new_tokens: int) -> bool:
            nonlocal tokens
            tokens += new_tokens
            if self._is_time_to_note():
                self._note(f"writing: {len(work.examples)} answers; {tokens} tokens in this run")
            is_empty = not (tokens or len(work.examples))
            return is_empty or work.seconds < end

        while goes_on(0):
            first = len(work.examples)
            turns = range(first, first + _ANSWERS_A_ROW * rows)
            prompts = [self._prompts[turn % len(self._prompts)] for turn in turns]
            writer.write(self._call_for(turns), prompts, work.examples, goes_on)
            if len(work.examples) == first:
                break
        if not len(work.examples):
            raise ValueError("the model wrote no answer: its logits are not finite")
        record.training_began = work.seconds
        has_few = len(work.examples) < _FEW_ANSWERS
        too_few = ", too few for a good head: give it more minutes" if has_few else ""
        self._note(f"wrote {len(work.examples)} answers{too_few}")
        limit = longest_text(self._target)
        if max(map(len, self._prompts)) + recipe.max_new_tokens > limit:
            cut = sum(len(example.tokens) > limit for example in work.examples)
            self._note(f"{cut} of them end past {limit} tokens, and are learned only that far")

    def train(self, output: Path) -> None:
        """Saves the head in `output` whenever it checks it."""
        work, recipe, record = self._work, self._recipe, self._work.record
        assert record.training_began is not None
        if record.free_tokens_per_step is None:
            record.free_tokens_per_step = self._tokens_per_step(None)
        head = self._new_head()
        trainer = Trainer(head, self._target, work.examples, batch_size=_TEXTS, seed=recipe.seed)
        if work.checkpoint.exists():
            trainer.restore(work.checkpoint)
        checking = self._timed(self._check, trainer.head)  # which also compiles it
        end = recipe.seconds - checking / 2
        next_check = work.seconds + min(checking / _CHECKING_SHARE, (end - work.seconds) / 2)
        next_checkpoint, recent = work.seconds, []
        while work.seconds < end or not trainer.steps:
            spent = work.seconds - record.training_began
            progress = spent / max(end - record.training_began, 1)
            recent.append(jax.device_get(trainer.step(progress)))
            if self._is_time_to_note():
                self._note(_describe(trainer, recent))
                recent = []
            if work.seconds > next_checkpoint:
                saving = self._timed(trainer.save, work.checkpoint)
                next_checkpoint = work.seconds + max(saving / _CHECKPOINT_SHARE, _NOTE_SECONDS)
                work.save()
            if next_check < work.seconds < end - 3 * checking:
                heads.save(trainer.head, output)
                checking = self._timed(self._check, trainer.head)
                next_check = work.seconds + max(checking / _CHECKING_SHARE, recipe.seconds / 20)
        # Drafting then reads half the bytes, in float32 on the CPU kernels too.
        heads.save(_in_bfloat16(trainer.head), output, target=self._target)
        self._check(trainer.head)

    def _call_for(self, turns: range) -> Call:
        count = len(self._prompts)
        # A prompt's later answers are all sampled, or they would repeat the first.
        temperatures = [_TEMPERATURES[turn % 2 if turn < count else 1] for turn in turns]
        seeds = [self._recipe.seed * 2**32 + turn for turn in turns]
        return Call(len(turns), self._recipe.max_new_tokens, temperature=temperatures, seed=seeds)

    def _new_head(self) -> Head:
        sample = itertools.islice(self._work.examples, _VOCABULARY_SAMPLE)
        vocabulary = heads.common_tokens((one.tokens[one.first :] for one in sample), self._target)
        key = jax.random.key(self._recipe.seed)
        kind = self._recipe.kind
        return heads.create(key, self._target, kind, vocabulary=vocabulary, own_output=False)

    def _tokens_per_step(self, head: Head | None) -> float:
        budget = min(self._recipe.max_new_tokens, 16 * _device.plan().head_batch)
        return held_out.tokens_per_step(
            self._target, head, self._held_out, budget, self._recipe.eos_ids
        )

    def _check(self, head: Head) -> None:
        self._note(
            f"held out: {self._tokens_per_step(head):.2f} tokens a step with the head, "
            f"{self._work.record.free_tokens_per_step:.2f} with the free drafters alone "
            f"({held_out.NODES} nodes)"
        )

    def _timed(self, function: Callable[[Any], None], argument: Any) -> float:
        began = self._work.seconds
        function(argument)
        return self._work.seconds - began

    def _is_time_to_note(self) -> bool:
        return self._work.seconds > self._last_note + _NOTE_SECONDS

    def _note(self, text: str) -> None:
        self._work.save()
        self._last_note = self._work.seconds
        self._say(f"[{_clock(self._last_note)} of {_clock(self._recipe.seconds)}] {text}")


def _in_bfloat16(head: Head) -> Head:
    return jax.tree.map(lambda weight: weight.astype(jnp.bfloat16), head)


def _describe(trainer: Trainer, recent: Sequence[dict[str, np.ndarray]]) -> str:
    loss = np.mean([metrics["loss"] for metrics in recent])
    accuracy = np.mean([metrics["accuracy"][0] for metrics in recent])
    return (
        f"training: step {trainer.steps}, epoch {trainer.epochs:.1f}, loss {loss:.2f}, "
        f"first guess right {accuracy:.0%}"
    )


def _clock(seconds: float) -> str:
    return "{}:{:02}".format(*divmod(round(seconds), 60))
