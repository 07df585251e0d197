"""Verifies a pass's trees, and commits what each row keeps. No layer is in this program."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jspec._internal import _control, _mesh
from jspec._internal._pytree import take
from jspec._internal._types import PyTree
from jspec.decode import State, commit
from jspec.decode import logprobs as reported
from jspec.decode.logprobs import PER_ROW, TopLogprobs
from jspec.decode.proposal import Proposal
from jspec.decode.stepping import draft_paths, verify_processed
from jspec.drafters.protocol import PackedLogits
from jspec.engine.compile import donating
from jspec.engine.kv.rows import Rows, RowSettings
from jspec.engine.passes.segments import Segments
from jspec.engine.request import Features
from jspec.logits import Logits
from jspec.models.packed import PackedInputs, count_through_last
from jspec.processors import Processors, masked
from jspec.rules import Coupled, Rule
from jspec.sampling import Sampling
from jspec.tree import NO_NODE, NO_TOKEN, ROOT, Tree, path_to
from jspec.verification import Verdict


class PassReport(NamedTuple):
    """What the host needs of a pass, for each of its S segments."""

    tokens: Array  # [S, D]
    logprobs: Array  # [S, D]
    path: Array  # [S, D] the accepted nodes
    drafts: Array  # [S, N] each node's token. Only those with a source are this step's
    parents: Array  # [S, N]
    sources: Array  # [S, N] of the drafts that were scored, else -1
    path_probs: Array  # [S, N] of all the drafts
    counts: Array  # [4, S] the tokens emitted, the drafts among them, the depth, and the `Finish`
    top: TopLogprobs | None
    kept_tokens: Array | None  # [S, D, M] the likeliest that could be sampled, and then -1


class Judged(NamedTuple):
    """What a drafter learns from, for each segment."""

    verdict: Verdict
    was_running: Array
    lengths: Array  # before the step


@dataclasses.dataclass(frozen=True)
class VerifyOptions:
    features: Features
    max_length: int | None
    most_trees: int  # in a pass
    backend: str


class _Lists(NamedTuple):
    """Of the likeliest tokens in each place, as in `PassReport`."""

    top: TopLogprobs | None
    kept_tokens: Array | None


class _Judge(NamedTuple):
    rows: Rows
    settings: RowSettings
    rule: Rule
    processors: Processors
    options: VerifyOptions

    def settings_of(self, row: Array) -> RowSettings:
        """A branch makes a GPU wait for the host. XLA drops those that constants decide."""
        own = self.settings.of(row)
        if self.options.features.filters:
            return own
        plain = jax.tree.map(lambda value: jnp.full(len(row), value), Sampling())
        return own.replace(sampling=plain.replace(temperature=own.sampling.temperature))

    def each_node(
        self, values: Array, row: Array, depth: Array, paths: Array, bits: Array | None
    ) -> PyTree:
        """The default rule's token after each of M nodes, or -1, and what to report of it."""
        raw, logits = self._logits(row, values[:, None], paths[:, None], bits)
        context = self.settings_of(row).context(None, self.rows.lengths[row])
        root = jnp.zeros_like(row)
        token, normalizer = logits.pick(root, context.keys, context.position + depth)
        logprob = normalizer.log_prob(logits.at(root, token))
        token = jnp.where(normalizer.ok, token, NO_TOKEN)
        alone = Verdict(root[:, None], token[:, None], root, logprob[:, None], normalizer.ok)
        results = alone.tokens, alone.logprobs, *self._report(row, alone, raw, logits)
        return jax.tree.map(lambda leaf: leaf[:, 0], results)

    def each_tree(
        self, values: Array, row: Array, tree: Tree, drafted: Array | None, bits: Array | None
    ) -> PyTree:
        """Any rule's verdict on M trees, whose `values` are [M, N, V]."""
        raw, logits = self._logits(row, values, draft_paths(tree), bits)
        context = self.settings_of(row).context(None, self.rows.lengths[row])
        verdict = verify_processed(context, tree, logits, drafted, self.rule)
        return verdict, *self._report(row, verdict, raw, logits)

    def _logits(
        self, row: Array, values: Array, paths: Array, bits: Array | None
    ) -> tuple[Logits, Logits]:
        """Raw and processed."""
        own, lengths = self.settings_of(row), self.rows.lengths[row]
        processors = self.processors if own.bias is None else self.processors.then(own.bias)

        def apply() -> Array:
            return processors.apply(values, own.context(self.rows.tokens[row], lengths), paths)

        # Gathering each node's text is wasted on rows that have no penalties.
        affected = processors.affect(own.context(None, lengths))
        changed = _control.when("processors", affected, apply, lambda: values)
        changed = changed if bits is None else masked(changed, bits.reshape(*paths.shape[:2], -1))
        raw = Logits(values, own.sampling, self.options.backend, not self.options.features.filters)
        return raw, raw.replace(values=changed)

    def _report(
        self, row: Array, verdict: Verdict, raw: Logits, logits: Logits
    ) -> tuple[Array, _Lists]:
        own, features = self.settings_of(row), self.options.features
        kind = own.logprob_kinds if features.logprobs == PER_ROW else features.logprobs
        affected = self.processors.affect(own.context(None, self.rows.lengths[row]))
        affected |= bool(features.biases or features.grammar)
        logprobs, top = reported.of_verdict(
            kind, features.top_logprobs, verdict, raw, logits, affected
        )
        if not (count := features.kept_tokens):
            return logprobs, _Lists(top, None)
        best = reported.of_likeliest("processed", verdict.indices, raw, logits, count)
        return logprobs, _Lists(top, jnp.where(best.logprobs > -jnp.inf, best.tokens, NO_TOKEN))


@donating(0)
def verify(
    rows: Rows,
    settings: RowSettings,
    trees: Proposal,
    table: Array,
    inputs: PackedInputs,
    logits: Array,
    rule: Rule,
    processors: Processors,
    bits: Array | None,
    *,
    options: VerifyOptions,
) -> tuple[Rows, Array, PassReport, Judged]:
    """Also returns which of the T tokens stay in the KV cache.

    `bits` ([T, V / 32]) are the tokens that grammars allow after each.
    """
    segments, judge = Segments(*table), _Judge(rows, settings, rule, processors, options)
    row, counts = segments.rows, jnp.where(segments.are_trees, segments.counts, 0)
    running = segments.are_trees & rows.running[row]
    drafts = jax.tree.map(lambda leaf: leaf[row], trees.replace(logits=None))
    tree = drafts.cut_to(jnp.maximum(counts, 1)).tree
    places = PackedLogits(logits, segments.offsets, counts).places(tree.size)
    is_node = segments.are_trees[inputs.segments]
    node = jnp.arange(len(logits), dtype=jnp.int32) - segments.offsets[inputs.segments]

    with jax.named_scope("verify"):
        if isinstance(rule, Coupled):
            own = inputs.segments, jnp.minimum(node, tree.size - 1)
            by_node = logits, inputs.rows, tree.depths()[own], draft_paths(tree)[own], bits
            live = count_through_last(is_node & inputs.real)
            picks = _control.map_live(judge.each_node, live, *by_node)
            verdict, logprobs, lists = _followed(tree, jax.tree.map(lambda x: x[places], picks))
        else:

            def each_tree(row: Array, tree: Tree, places: Array) -> PyTree:
                drafted = None if trees.logits is None else trees.logits[row]
                own_bits = None if bits is None else bits[places]
                return judge.each_tree(logits[places], row, tree, drafted, own_bits)

            first = jax.tree.map(lambda leaf: leaf[: options.most_trees], (row, tree, places))
            judged = _control.map_live(each_tree, count_through_last(running), *first)
            every = jnp.minimum(jnp.arange(len(row)), options.most_trees - 1)
            verdict, logprobs, lists = jax.tree.map(lambda leaf: leaf[every], judged)

    with jax.named_scope("commit"):
        own_settings, lengths = settings.of(row), rows.lengths[row]
        finish = jnp.where(segments.are_trees, rows.finish[row], -1)
        state = State(own_settings.context(None, lengths), own_settings.budgets, finish, None, None)
        emitted, finish = commit.cut(options.max_length, state, verdict)
        # The last token emitted is the next root, so the cache keeps as many nodes as tokens.
        is_emitted = jnp.arange(tree.longest_path)[None] < emitted[:, None]
        path = jnp.where(is_emitted, verdict.indices, NO_NODE)
        kept = ~is_node | (path[inputs.segments] == node[:, None]).any(1)
        target = jnp.where(running, row, len(rows.lengths))
        columns = lengths[:, None] + jnp.arange(tree.longest_path)[None]
        after = rows.replace(
            tokens=rows.tokens.at[target[:, None], columns].set(verdict.tokens, mode="drop"),
            lengths=rows.lengths.at[target].set(lengths + emitted, mode="drop"),
            finish=rows.finish.at[target].set(finish, mode="drop"),
        )

    sources = jnp.where(tree.parents >= 0, drafts.sources, -1)
    accepted = jnp.minimum(verdict.num_accepted, emitted)
    counted = jnp.stack([emitted, accepted, tree.depths().max(1), finish])
    report = PassReport(
        tokens=verdict.tokens,
        logprobs=logprobs,
        path=verdict.indices,
        drafts=tree.tokens,
        parents=tree.parents,
        sources=sources,
        path_probs=drafts.path_probs,
        counts=counted,
        top=lists.top,
        kept_tokens=lists.kept_tokens,
    )
    results = after, kept, report, Judged(verdict, running, lengths)
    return _mesh.replicate(results, _mesh.mesh_of(logits))


def _followed(tree: Tree, by_node: PyTree) -> tuple[Verdict, Array, _Lists]:
    """The path on which each draft is its parent's pick, from `each_node`'s [S, N] results."""
    is_picked = (tree.tokens == take(by_node[0], tree.parents)).at[:, ROOT].set(True)
    is_reached = (is_picked[:, None] | ~tree.mask()).all(-1)
    leaf = jnp.where(is_reached, tree.depths(), -1).argmax(1)
    path = path_to(tree, leaf)
    picks, sampled_logprobs, logprobs, lists = take(by_node, path)
    tokens = jnp.where(path >= 0, picks, NO_TOKEN)
    sampled_logprobs = jnp.where(tokens >= 0, sampled_logprobs, 0.0)
    ok = take(by_node[0], leaf) >= 0
    return Verdict(path, tokens, take(tree.depths(), leaf), sampled_logprobs, ok), logprobs, lists
