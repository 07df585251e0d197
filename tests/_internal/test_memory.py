"""A CPU's memory under control groups, on made-up /proc and /sys trees, and running out of it."""

import os
import types

import jax
import jax.numpy as jnp
import psutil
import pytest

import jspec
from jspec._internal import _cgroup, _memory
from jspec.engine.runner import Runner
from tests import tiny

MB = 2**20
HOST = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
NO_LIMIT = 9223372036854771712
V2 = "30 23 0:26 / /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw,nsdelegate"
V1 = """33 32 0:30 / /sys/fs/cgroup/cpu rw - cgroup cgroup rw,cpu
36 32 0:33 {} /sys/fs/cgroup/memory rw - cgroup cgroup rw,memory
42 32 0:39 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw"""


def v2(folder, limit, used=0, cache=0, shared=0, name="memory.max"):
    stat = f"file {cache + shared}\nactive_file {cache // 2}\ninactive_file {cache // 2}"
    files = {name: limit, "memory.current": used + cache + shared, "memory.stat": stat}
    return {f"sys/fs/cgroup/{folder}/{name}": value for name, value in files.items()}


def v1(folder, limit, used=0, cache=0, above=NO_LIMIT):
    stat = f"inactive_file 0\ntotal_inactive_file {cache}\nhierarchical_memory_limit {above}"
    files = {"limit_in_bytes": limit, "usage_in_bytes": used + cache, "stat": stat}
    return {f"sys/fs/cgroup/memory/{folder}/memory.{name}": x for name, x in files.items()}


@pytest.fixture
def system(tmp_path, monkeypatch):
    def make(groups, mounts, files):
        for name, text in {
            "proc/self/cgroup": groups,
            "proc/self/mountinfo": mounts,
            **files,
        }.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n" if text != "" else "")

    monkeypatch.setattr(_cgroup, "_ROOT", tmp_path)
    monkeypatch.setattr(jax, "live_arrays", lambda _: [])
    _cgroup.limited_below.cache_clear()
    yield make
    _cgroup.limited_below.cache_clear()


SYSTEMS = {
    "no groups": ("", "", {}, HOST),
    "no limit": ("0::/user", V2, v2("user", "max", used=MB), HOST),
    "a container": ("0::/", V2, v2("", 900 * MB, 100 * MB, cache=700 * MB), 800 * MB),
    "shared memory": ("0::/", V2, v2("", 900 * MB, shared=300 * MB), 600 * MB),
    "a soft limit": ("0::/a", V2, v2("a", 500 * MB, name="memory.high"), 500 * MB),
    "over the limit": ("0::/", V2, v2("", MB, 2 * MB), 0),
    "no statistics": (
        "0::/",
        V2,
        v2("", 9 * MB, 8 * MB) | {"sys/fs/cgroup//memory.stat": ""},
        9 * MB,
    ),
    "Slurm": (
        "0::/slurm/job_7/step_0",
        V2,
        v2("slurm/job_7/step_0", "max") | v2("slurm/job_7", 500 * MB, MB) | v2("slurm/job_8", MB),
        499 * MB,
    ),
    "a full parent": ("0::/a/b", V2, v2("a/b", 500 * MB) | v2("a", 900 * MB, 600 * MB), 300 * MB),
    "Slurm, version 1": (
        "4:memory:/slurm/job_7/step_0\n1:cpu:/other\n0::/",
        V1.format("/"),
        v1("slurm/job_7/step_0", NO_LIMIT) | v1("slurm/job_7", 500 * MB, MB, cache=400 * MB),
        499 * MB,
    ),
    "a container, version 1": (
        "4:memory:/docker/abc",
        V1.format("/docker/abc"),
        v1("", NO_LIMIT, MB, above=500 * MB),
        499 * MB,
    ),
    "a path outside the mount": ("4:memory:/host", V1.format("/pod"), v1("", 5 * MB), 5 * MB),
}


@pytest.mark.parametrize("name", SYSTEMS)
def test_the_least_limit_less_what_is_in_use(name, system):
    *tree, expected = SYSTEMS[name]
    system(*tree)
    assert _memory.device_bytes() == expected


@pytest.mark.parametrize(("resident", "expected"), [(300, 700), (50, 550)])
def test_weights_that_are_loaded_do_not_count_twice(resident, expected, system, monkeypatch):
    """Nor do arrays count that the system has not yet given memory to."""
    pages = types.SimpleNamespace(rss=(resident + 70) * MB, shared=70 * MB)
    monkeypatch.setattr(psutil.Process, "memory_info", lambda _: pages)
    system("0::/", V2, v2("", 900 * MB, used=400 * MB))
    monkeypatch.setattr(jax, "live_arrays", lambda _: [jnp.zeros(MB, jnp.uint8)] * 200)
    assert _memory.bytes_in_use() == min(resident, 200) * MB
    _memory.require_room("weights", weights=expected * MB, mesh=None, advice="")
    with pytest.raises(MemoryError):
        _memory.require_room("weights", weights=expected * MB + 1, mesh=None, advice="")


@pytest.mark.parametrize("kind", [jax.errors.JaxRuntimeError, ValueError])
def test_an_allocation_that_fails_in_a_step_is_a_memory_error(kind, monkeypatch):
    def launch(*_):
        raise kind("RESOURCE_EXHAUSTED: ran out")

    monkeypatch.setattr(Runner, "launch", launch)
    model = jspec.models.from_function(lambda table, tokens: table[tokens], jnp.eye(10))
    with pytest.raises(MemoryError, match="ran out: lower batch_size"):
        jspec.LLM(model, tokenizer=tiny.Ids(), drafter=None).complete([1], 3)


def test_running_out_of_memory_shrinks_the_kv_cache_and_loses_no_request(monkeypatch):
    launch, sizes = Runner.launch, []

    def within_memory(runner, plan, drain):
        sizes.append(runner.pool.usage().bytes)
        if sizes[-1] > sizes[0] / 2 and any(one.emitted > 2 for one in plan.decoding):
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: ran out")
        return launch(runner, plan, drain)

    monkeypatch.setattr(Runner, "launch", within_memory)
    model, prompts = tiny.decoder(layers=1), [[1, 2], [3]]
    llm = jspec.LLM(model, tokenizer=tiny.Ids(), drafter=None)
    assert llm.complete(prompts, 9) == [tiny.plain(model, prompt, 9) for prompt in prompts]
    assert len(set(sizes)) == 3 and not llm.stats().failed
