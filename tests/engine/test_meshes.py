"""What crosses between devices, what each holds, and the replicas along a data axis."""

import dataclasses
import functools
import logging
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding

import jspec
from jspec._internal import _device, _memory, _resharding
from jspec.drafters import DraftModel
from jspec.drafters.ranking import top_tokens
from jspec.engine.compile import Compiler
from jspec.engine.kv import pool_size
from jspec.engine.layout import EngineSettings, layout_of
from jspec.engine.models import Models
from jspec.engine.placement import placed, replica_meshes
from jspec.engine.replica_choice import ReplicaChooser
from jspec.engine.request import BatchKey, EngineRequest
from jspec.llm import client
from jspec.models.attention.kv_copies import with_kv_copies
from jspec.models.checkpoints.architectures.llama import TENSORS
from jspec.models.checkpoints.architectures.qwen3_5 import QWEN3_5
from jspec.models.checkpoints.layout import TensorLayout
from jspec.models.config import DeltaRuleConfig, Layer
from jspec.models.decoder import Decoder
from tests import hlo, tiny
from tests.engine.fake import FakeEngine

# No other axis has these sizes, or a shard of them.
VOCAB, HEAD_SIZE = 4 * 23, 14
PROMPT = [1, 2, 3, 4] * 5
SETTINGS = {"tokenizer": tiny.Ids(), "pass_tokens": 20, "compile_cache": False}


def mesh_of(**axes):
    sizes = list(axes.values())
    return Mesh(np.reshape(jax.devices()[: np.prod(sizes)], sizes), tuple(axes))


@functools.cache
def decoder(recurrent=False, **changes):
    """Its two key heads are fewer than four devices."""
    config = tiny.decoder(vocab_size=VOCAB, heads=2).config
    config = dataclasses.replace(config, head_size=HEAD_SIZE, **changes)
    if recurrent:
        delta = DeltaRuleConfig(4, 4, HEAD_SIZE, HEAD_SIZE, conv_size=4)
        layers = Layer(recurrent=True), config.layers[0]
        config = dataclasses.replace(config, delta=delta, layers=layers)
    rng = np.random.default_rng(0)

    def random(leaf):
        values = rng.standard_normal(leaf.shape, np.float32)
        return jax.device_put(0.4 * values + (leaf.ndim == 1))

    return jax.tree.map(random, Decoder.blank(config))


def sharded(model, mesh):
    """As `load` would place it."""
    return TensorLayout(model, model.config, {**QWEN3_5.tensors, **TENSORS}).sharded(model, mesh)


def programs_of(llm):
    caches = [engine.worker._programs for engine in llm._client.engine.engines]
    for cache in caches:
        caches += cache.narrower.values()
        for (function, _), program in cache.programs.items():
            yield function.__name__, hlo.Program(program.future.result())


def assert_only_activations_cross(llm):
    """Returns the programs, by name."""
    programs = list(programs_of(llm))
    for name, program in programs:
        for one in program.collectives():
            sizes = {size for shape in one.shapes for size in shape}
            assert all(size % HEAD_SIZE and size % (VOCAB // 4) for size in sizes), (name, one.line)
    return dict(programs)


@pytest.mark.slow
def test_neither_the_cache_nor_the_logits_cross_between_devices():
    model = sharded(decoder(), mesh_of(model=4))
    drafter = DraftModel(model, 2, width=2, sampled=True)
    llm = jspec.LLM(model, drafter=drafter, tune=False, batch_size=2, **SETTINGS)
    sampling = {"temperature": 0.8, "top_k": 7, "top_p": 0.9}
    results = llm.generate([PROMPT] * 2, 6, seed=0, top_logprobs=2, **sampling)
    keys = [jax.random.fold_in(tiny.KEY, index) for index in range(2)]
    expected = [tiny.plain(decoder(), PROMPT, 6, key, **sampling) for key in keys]
    assert [result.token_ids for result in results] == expected
    logprobs = jax.nn.log_softmax(tiny.forward(decoder(), PROMPT)[-1])
    best = {int(token): float(logprobs[token]) for token in np.argsort(logprobs)[-2:]}
    assert results[0].top_logprobs[0] == pytest.approx(best, abs=1e-4)
    assert llm.score(PROMPT, expected[0]).logprobs == pytest.approx(results[0].logprobs, abs=1e-4)

    programs = assert_only_activations_cross(llm)
    assert {"keep", "copy_page", "catch_up", "draft", "learn", "score"} <= programs.keys()
    # One for the embedding, and two in each of the two layers.
    assert [one.opcode for one in programs["forward"].collectives()] == ["all-reduce"] * 5
    pages = llm._client.engine.worker.pool.cache.pages[0]
    assert (pages.shape[1], pages.addressable_shards[0].data.shape[1]) == (4, 1)


@pytest.mark.slow
def test_recurrent_states_and_a_copys_keys_stay_where_they_are():
    model = sharded(decoder(recurrent=True), mesh_of(tp=4))
    llm = jspec.LLM(model, drafter="self", tune=False, batch_size=2, **SETTINGS)
    assert llm.complete([PROMPT] * 2, 5) == [tiny.plain(decoder(recurrent=True), PROMPT, 5)] * 2
    assert {"load_state", "copy_state", "draft"} <= assert_only_activations_cross(llm).keys()


@pytest.mark.slow
def test_a_rule_that_reads_the_drafts_logits_gathers_neither_models():
    def complete(mesh):
        target, draft = (sharded(one, mesh) for one in (decoder(), tiny.perturbed(decoder())))
        llm = jspec.LLM(target, drafter=DraftModel(draft, 2, sampled=True), **SETTINGS)
        return llm, llm.complete(PROMPT, 8, temperature=1.5, seed=0, rule=jspec.rules.Rejection())

    llm, tokens = complete(mesh_of(model=4))
    assert tokens == complete(mesh_of(model=1))[1]
    assert_only_activations_cross(llm)


def test_generate_splits_the_cache_of_few_key_heads():
    def generate(model):
        return jspec.generate(tiny.KEY, model, [PROMPT], max_new_tokens=4, backend="jnp")

    model = sharded(decoder(), mesh_of(model=4))
    compiled = jax.jit(generate).lower(model).compile()
    assert tiny.rows(compiled(model)) == [tiny.plain(decoder(), PROMPT, 4)]
    assert f"f32[1,1,25,{HEAD_SIZE}]" in compiled.as_text()  # one device's part of the cache
    crossing = [shape for one in hlo.Program(compiled).collectives() for shape in one.shapes]
    assert not [shape for shape in crossing if {HEAD_SIZE, VOCAB, VOCAB // 4} & set(shape)]


@pytest.mark.parametrize("quantized", [False, True])
def test_copies_of_key_heads_change_no_logit(quantized):
    unusual = {"qkv_bias": True, "qk_norm": True, "qk_norm_spans_heads": True}
    model = jspec.models.quantize(decoder(), "int4") if quantized else decoder(**unusual)
    layout = TensorLayout(decoder() if quantized else model, model.config, TENSORS)
    on_mesh = layout.sharded(model, mesh_of(model=4))
    copied = with_kv_copies(on_mesh)
    assert [one.blocks[0].attention.config.kv_heads for one in (on_mesh, copied)] == [2, 4]
    np.testing.assert_allclose(tiny.forward(copied, PROMPT), tiny.forward(model, PROMPT), atol=1e-4)


def test_ties_between_devices_go_to_the_lowest_token():
    scores = np.tile(np.float32([0, 1, 0]), (2, 4))
    split = jax.device_put(scores, NamedSharding(mesh_of(model=4), jax.P(None, "model")))
    _, tokens = jax.jit(top_tokens, static_argnums=1)(split, 5)
    assert tokens.tolist() == [[1, 4, 7, 10, 0]] * 2


# Moving weights


@pytest.fixture
def assembled(monkeypatch):
    """The shapes of the split arrays that are put together on the host."""
    seen, kind = [], type(jax.numpy.zeros(()))
    value = kind._value.fget

    def watched(array):
        if not array.is_fully_replicated:
            seen.append(array.shape)
        return value(array)

    monkeypatch.setattr(kind, "_value", property(watched))
    return seen


def test_an_array_moves_between_any_shardings_without_the_host(assembled):
    devices, values = jax.devices(), np.arange(144, dtype=np.float32).reshape(12, 12)
    shardings = [
        NamedSharding(jax.make_mesh((2, 2), ("fsdp", "tp")), jax.P("fsdp", "tp")),
        NamedSharding(Mesh(devices[::-1], "model"), jax.P(None, "model")),
        NamedSharding(Mesh(devices[2:], "model"), jax.P("model")),
        NamedSharding(Mesh(devices[:3], "model"), jax.P("model")),
        jax.sharding.make_single_device_sharding(devices[1]),
    ]
    for source in shardings:
        for target in shardings:
            array = _resharding.moved(jax.device_put(values, source), target)
            assert array.sharding == target and not assembled
            for shard in array.addressable_shards:
                np.testing.assert_array_equal(shard.data, values[shard.index])
    jax.device_put(jax.device_put(values, shardings[2]), shardings[3])
    assert assembled  # so the watch works


def test_a_long_queue_of_moves_ends():
    """Without a wait for each, CPU devices deadlock and XLA aborts the process."""
    mesh, values = mesh_of(fsdp=2, tp=2), np.ones((512, 512), np.float32)
    array = jax.device_put(values, NamedSharding(mesh, jax.P(None, ("fsdp", "tp"))))
    arrays = [_resharding.moved(array, NamedSharding(mesh, jax.P("tp"))) for _ in range(40)]
    assert all(one.is_ready() for one in arrays)


# Replicas


def test_each_place_along_a_data_axis_is_a_replica(assembled):
    mesh = mesh_of(fsdp=2, tp=2)
    llm = jspec.LLM(sharded(decoder(), mesh), drafter=None, batch_size=4, **SETTINGS)
    engines, prompts = llm._client.engine.engines, [PROMPT, PROMPT[1:]]
    with jax.set_mesh(mesh):  # as in a trainer's loop
        samples = llm.complete(prompts, 4, n=2)
    assert samples == [[tiny.plain(decoder(), prompt, 4)] * 2 for prompt in prompts]
    for engine, prompt, devices in zip(engines, prompts, mesh.devices, strict=True):
        stats, pages = engine.stats(), engine.worker.pool.cache.pages[0]
        assert (stats.finished, stats.cached_tokens) == (2, len(prompt) - 1)
        assert pages.sharding.device_set == set(devices)
    assert llm.stats().finished == 4

    llm.complete(prompts[1], 1)  # goes to the replica that has it
    assert engines[1].stats().cached_tokens == 2 * (len(prompts[1]) - 1)

    other, compilations = tiny.perturbed(decoder(), 0.3), llm.stats().compilations
    llm.set_params(jax.device_put(other, NamedSharding(mesh, jax.P(("fsdp", "tp")))))
    assert not assembled
    assert llm.complete(prompts, 4) == [tiny.plain(other, prompt, 4) for prompt in prompts]
    assert (llm.stats().weight_version, llm.stats().compilations) == (1, compilations)


@pytest.mark.slow
@pytest.mark.usefixtures("retraced")
def test_replicas_warm_up_pause_and_cancel_together():
    llm = jspec.LLM(sharded(decoder(), mesh_of(data=2)), drafter=None, batch_size=2, **SETTINGS)
    llm.warmup()
    compilations = llm.stats().compilations
    llm.pause()
    kept, dropped, last = (llm.submit(PROMPT[first:], 4) for first in range(3))
    assert [engine.load for engine in llm._client.engine.engines] == [2, 1]
    assert dropped.cancel() and llm.stats().paused
    llm.resume()
    for request, first in (kept, 0), (last, 2):
        assert request.result().token_ids == tiny.plain(decoder(), PROMPT[first:], 4)
    llm.close()
    stats = llm.stats()
    assert (stats.finished, stats.cancelled, stats.compilations) == (2, 1, compilations)


@pytest.mark.parametrize("axes", [{"tp": 2, "data": 2}, {"data": 4}])
def test_replicas_share_the_weights_arrays(axes):
    model = sharded(decoder(), mesh_of(**axes))

    def buffers(model):
        shards = (shard for leaf in jax.tree.leaves(model) for shard in leaf.addressable_shards)
        return [shard.data.unsafe_buffer_pointer() for shard in shards]

    replicas = [placed(Models(model), mesh).target for mesh in replica_meshes(model)]
    assert len(replicas) == axes["data"]
    assert sorted(one for replica in replicas for one in buffers(replica)) == sorted(buffers(model))


def test_a_process_among_several_has_one_engine_even_on_its_own_devices(monkeypatch):
    """It has no threads, so only the replica that it waits on would take steps."""
    model = sharded(decoder(), mesh_of(data=2))
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    assert replica_meshes(model) == [None]


def test_a_caller_wakes_when_two_replicas_end_its_requests_at_once(monkeypatch):
    changes = client.ChangeSignal()
    waited = [changes.next]

    def after_a_switch_of_threads():
        monkeypatch.undo()
        changes.announce()  # the other replica
        waited.append(changes.next)  # the caller, which that woke
        return client._uncancellable()

    monkeypatch.setattr(client, "_uncancellable", after_a_switch_of_threads)
    changes.announce()
    assert [future.done() for future in waited] == [True, True]


def shares(chooser, prompts, loads):
    """For each replica, the indices of the prompts that it gets."""
    requests = [EngineRequest(prompt=np.int32(one), budget=1, key=BatchKey()) for one in prompts]
    return [list(map(requests.index, own)) for own in chooser.share_out(requests, loads)]


def test_samples_stay_together_as_far_as_a_batch_holds_them():
    assert shares(ReplicaChooser(2, 4), [[1], [2], [1], [2]], [0, 0]) == [[0, 2], [1, 3]]
    assert shares(ReplicaChooser(2, 2), [[1]] * 4, [0, 0]) == [[0, 1], [2, 3]]


def test_a_conversation_returns_to_its_replica_unless_that_is_too_busy():
    chooser, first, second = ReplicaChooser(2, 8), [1] * 100, [2] * 100
    assert shares(chooser, [first, second], [0, 0]) == [[0], [1]]
    assert shares(chooser, [second + [3] * 50], [0, 2]) == [[], [0]]
    assert shares(chooser, [second + [4] * 50], [0, 3]) == [[0], []]


def test_a_system_prompt_does_not_pull_a_job_to_one_replica():
    prompts = [[1] * 200 + [last] for last in range(64)]
    assert list(map(len, shares(ReplicaChooser(4, 16), prompts, [0] * 4))) == [16] * 4


# Memory


@pytest.mark.parametrize(("heads", "page_share"), [(4, 1 / 4), (2, 1)])
@pytest.mark.usefixtures("retraced")
def test_memory_is_budgeted_by_what_a_device_really_holds(heads, page_share, monkeypatch):
    """Two query heads can't be split over four devices."""
    monkeypatch.setattr(_device, "is_cpu", lambda: False)
    monkeypatch.setattr(_memory, "device_bytes", lambda: 10**7)
    mesh = mesh_of(model=4)
    models = placed(Models(sharded(decoder(heads=heads), mesh)), mesh)
    layout = layout_of(models, EngineSettings(batch_size=2), 256)
    footprint = pool_size.footprint_of(layout, models, Compiler(None))
    held = sum(leaf.addressable_shards[0].data.nbytes for leaf in jax.tree.leaves(models.target))
    assert (footprint.weights, footprint.page_share) == (held, page_share)
    assert footprint.free_bytes() == (10**7 - held - footprint.rows) / page_share


@pytest.mark.parametrize(("pages", "fraction", "notes"), [(6, "", 1), (6, ".9", 0), (999, "", 0)])
def test_a_gpu_says_once_that_its_memory_fraction_is_the_limit(
    pages, fraction, notes, monkeypatch, caplog
):
    engine = FakeEngine(batch_size=4, pages=pages)
    monkeypatch.setattr(_device, "current", lambda: SimpleNamespace(platform="gpu"))
    monkeypatch.setenv("XLA_CLIENT_MEM_FRACTION", fraction)
    _memory.note_full_kv_cache.cache_clear()
    with caplog.at_level(logging.WARNING, "jspec"):
        engine.call(12, 12, 12, 12)
        engine.run()
    assert caplog.text.count("XLA_CLIENT_MEM_FRACTION") == notes
