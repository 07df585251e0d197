import concurrent.futures
import logging
import os
import threading

import jax
import numpy as np
import pytest

from jspec import LLM
from jspec._internal import _disk_cache as disk_cache
from jspec.engine import compile
from jspec.engine.compile import Compiler, ProgramCache
from tests import tiny, traces

pytestmark = pytest.mark.usefixtures("uncached")


def scaled(values, *, factor):
    return values * factor


def run(folder, factor=2):
    """As a new process would."""
    traces.start_anew()
    values = np.arange(3, dtype=np.float32)
    return Compiler(folder).precompile(scaled, values, factor=factor)(values).tolist()


@pytest.fixture
def warned(caplog):
    """Gives jspec's warnings so far."""
    return lambda: [
        text
        for name, level, text in caplog.record_tuples
        if name == "jspec" and level >= logging.WARNING
    ]


def test_a_program_is_compiled_once_and_another_is_not_taken_for_it(tmp_path, compilations, warned):
    assert [run(tmp_path), run(tmp_path), run(tmp_path, 3)] == [[0, 2, 4], [0, 2, 4], [0, 3, 6]]
    assert len(compilations) == len(list(tmp_path.iterdir())) == 2 and not warned()


@pytest.mark.parametrize("damage", [lambda data: data[:-9], lambda data: b"", bytes.swapcase])
def test_a_damaged_file_is_replaced(damage, tmp_path, compilations, warned):
    run(tmp_path)
    (path,) = tmp_path.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert run(tmp_path) == run(tmp_path) == [0, 2, 4] and len(compilations) == 2
    (warning,) = warned()
    assert f"can't load a program from {tmp_path}" in warning and "decompressing" in warning


def test_an_exit_waits_for_no_program_that_a_rehearsal_has_yet_to_trace():
    compiler, values = Compiler(None), np.arange(3, dtype=np.float32)
    has_begun = threading.Event()

    def rehearse():
        has_begun.set()
        assert compile._is_exiting.wait(120)
        compiler.precompile(scaled, values, factor=7)

    rehearsal = compiler.in_background("a drafter", rehearse)
    has_begun.wait()
    compile._finish_threads()
    assert isinstance(rehearsal.exception(), concurrent.futures.CancelledError)
    assert compiler.compilations == 0


def test_a_folder_that_cannot_be_written_costs_only_time_and_is_named_once(tmp_path, warned):
    (tmp_path / "file").touch()
    folder = tmp_path / "file" / "programs"
    assert [run(folder), run(folder, 3)] == [[0, 2, 4], [0, 3, 6]]
    (warning,) = warned()
    assert f"can't save a program in {folder}" in warning and "Not a directory" in warning


def test_the_programs_that_went_unused_longest_are_removed(tmp_path, monkeypatch):
    def files_after(factor):
        run(tmp_path, factor)
        return set(tmp_path.iterdir())

    (first,) = files_after(2)
    (second,) = files_after(3) - {first}
    monkeypatch.setattr(disk_cache, "MOST_BYTES", 2.5 * first.stat().st_size)
    os.utime(first, (1, 1)), os.utime(second, (2, 2))
    run(tmp_path, 2)
    assert files_after(4) & {first, second} == {first}


def test_of_two_threads_that_trace_one_variant_the_later_gets_the_earliers_program(monkeypatch):
    cache, trace = ProgramCache(Compiler(None)), Compiler.precompile

    def overtaken(*arguments, **static):
        monkeypatch.undo()
        cache.run(scaled, "one", np.float32(1), factor=21)
        return trace(*arguments, **static)

    monkeypatch.setattr(Compiler, "precompile", overtaken)
    assert cache.run(scaled, "one", np.float32(1), factor=22) == 21


def test_precompiling_does_not_wait_for_the_compiler(monkeypatch):
    may_finish, compile_ = threading.Event(), jax.stages.Lowered.compile
    monkeypatch.setattr(
        jax.stages.Lowered, "compile", lambda *args: may_finish.wait(60) and compile_(*args)
    )
    program = Compiler(None).precompile(scaled, np.float32(1), factor=7)
    assert not program.future.done()
    may_finish.set()
    assert program(np.float32(2)) == 14


def test_the_users_own_settings_come_first(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert disk_cache.folder_for(True) == tmp_path / "jspec" / "programs"
    assert disk_cache.folder_for(False) is None
    assert disk_cache.folder_for(str(tmp_path)) == tmp_path
    for name, value in [
        ("jax_compilation_cache_dir", "x"),
        ("jax_enable_compilation_cache", False),
    ]:
        before = jax.config.values[name]
        jax.config.update(name, value)
        try:
            assert disk_cache.folder_for(True) is None
        finally:
            jax.config.update(name, before)
    with pytest.raises(TypeError, match="compile_cache must be"):
        LLM("x", compile_cache=None)


@pytest.mark.slow
def test_an_llm_starts_from_disk_and_changes_nothing_for_other_programs(
    tmp_path, compilations, warned
):
    def complete():
        traces.start_anew()
        llm = LLM(tiny.decoder(layers=1), tokenizer=tiny.Ids(), compile_cache=tmp_path, tune=False)
        return llm.complete([1, 2, 3], 9)

    settings, first = dict(jax.config.values), complete()
    files = set(tmp_path.iterdir())
    compilations.clear()
    assert complete() == first and not compilations and not warned()
    jax.jit(lambda x: x + 1)(1)
    assert jax.config.values == settings and set(tmp_path.iterdir()) == files


def test_each_device_and_each_order_of_a_mesh_has_its_own_program(tmp_path):
    def run_on(sharding):
        traces.start_anew()
        values = jax.device_put(np.arange(4, dtype=np.float32), sharding)
        result = Compiler(tmp_path).precompile(scaled, values, factor=2)(values)
        assert result.tolist() == [0, 2, 4, 6] and result.sharding.device_set == values.devices()

    first, second, third = jax.devices("cpu")[:3]
    for device in first, second, third:
        with jax.default_device(device):
            run_on(None)
    for order in [first, second], [second, first], [second, third]:
        run_on(jax.NamedSharding(jax.sharding.Mesh(order, "x"), jax.P("x")))
    assert len(list(tmp_path.iterdir())) == 6


@pytest.mark.parametrize(
    ("broken", "action"),
    [
        ("jspec._internal._private.compilation_key", "name a program"),
        ("jax.experimental.serialize_executable.serialize", "save a program"),
        ("jax.experimental.serialize_executable.deserialize_and_load", "load a program"),
        ("os.utime", "mark a program"),
        ("jspec._internal._disk_cache._prune", "remove old programs"),
    ],
)
def test_what_goes_wrong_in_the_cache_is_logged_and_fails_no_call(
    broken, action, tmp_path, monkeypatch, warned
):
    run(tmp_path)
    monkeypatch.setattr(broken, lambda *_: {}["anything"])
    assert [run(tmp_path), run(tmp_path, 3)] == [[0, 2, 4], [0, 3, 6]]
    (warning,) = warned()
    assert warning.startswith(f"jspec can't {action}") and warning.endswith("KeyError: 'anything'")


def test_a_processor_that_calls_into_python_runs_and_is_not_kept(tmp_path):
    def on_the_host(logits, prefix):
        return jax.pure_callback(lambda x: -x, logits, logits, vmap_method="broadcast_all")

    def complete(processor):
        llm = LLM(
            tiny.decoder(layers=1), tokenizer=tiny.Ids(), compile_cache=tmp_path, drafter=None
        )
        return llm.complete([1, 2, 3], 5, processors=[processor]), len(list(tmp_path.iterdir()))

    assert complete(lambda logits, prefix: -logits) == complete(on_the_host)


def test_a_compilation_that_failed_is_tried_again(monkeypatch):
    def out_of_memory(*_):
        raise MemoryError("in XLA")

    llm = LLM(tiny.decoder(layers=1), tokenizer=tiny.Ids(), compile_cache=False, drafter=None)
    with monkeypatch.context() as patch, pytest.raises(MemoryError, match="in XLA"):
        patch.setattr(jax.stages.Lowered, "compile", out_of_memory)
        llm.complete([1, 2, 3], 5)
    assert llm.complete([1, 2, 3], 5) == tiny.plain(llm.model, [1, 2, 3], 5)


def test_a_wait_ends_once_nobody_wants_the_program(monkeypatch):
    may_finish, compile_ = threading.Event(), jax.stages.Lowered.compile
    monkeypatch.setattr(
        jax.stages.Lowered, "compile", lambda *args: may_finish.wait(60) and compile_(*args)
    )
    compiler = Compiler(None)
    program = compiler.precompile(scaled, np.float32(1), factor=13)
    compiler.is_wanted = lambda: False
    with pytest.raises(concurrent.futures.CancelledError):
        compiler.wait(program)
    assert compiler.compiling == ("scaled",)
    may_finish.set()
    compiler.finish()
    assert not compiler.compiling and program(np.float32(2)) == 26
