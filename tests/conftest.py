import contextlib
import gc
import os
import sys
from pathlib import Path

# The tests run in parallel already, so threads inside each only add work. NumPy's and PyTorch's
# read this as they load, and would spin while they wait for a core.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# Compiling is most of the suite's time. Set here, it also reaches the processes that tests start.
os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"

import jax
import numpy as np
import pytest
from hypothesis import HealthCheck, settings
from jax.experimental.compilation_cache import compilation_cache

from tests import traces

# Without these, libtpu would look for a cloud's metadata server.
os.environ.update(
    TPU_SKIP_MDS_QUERY="1",
    TPU_ACCELERATOR_TYPE="v5litepod-4",
    TPU_WORKER_HOSTNAMES="localhost",
    TPU_WORKER_ID="0",
)
FLAGS = "--xla_cpu_parallel_codegen_split_count=1 --xla_cpu_multi_thread_eigen=false"
if jax.__version_info__ < (0, 11):  # the older emitters compile small programs much sooner
    FLAGS += " --xla_cpu_use_fusion_emitters=false"
os.environ.setdefault("XLA_FLAGS", FLAGS)
gc.set_threshold(100_000)  # tracing makes many objects and few cycles
jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_default_matmul_precision", "highest")

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

COMPILED = "/jax/core/compile/backend_compile_duration"
MAPPINGS = Path("/proc/self/maps")
MOST_MAPPINGS = 10_000  # Linux allows 65,530, but 20,000 already take 9 GB and save no time


def pytest_configure(config):
    """Workers and later runs share compiled programs. `--cache-clear` starts anew."""
    if hasattr(config, "cache"):
        jax.config.update("jax_compilation_cache_dir", str(config.cache.mkdir("programs")))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def pytest_collection_finish():
    gc.freeze()  # or each collection would walk all that PyTorch and transformers define


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    seen = set()
    for item in reversed(items):
        if item.get_closest_marker("many_cases"):
            if item.function in seen:
                item.add_marker(pytest.mark.slow)
                item.add_marker(pytest.mark.further_case)
            seen.add(item.function)


@pytest.fixture(autouse=True, scope="session")
def programs_on_disk(tmp_path_factory):
    """An `LLM` in a subprocess keeps its programs in a folder of this run."""
    # The hub's cache would move along with it.
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    os.environ.setdefault("HF_HOME", os.path.join(caches, "huggingface"))
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.getbasetemp())


@pytest.fixture(autouse=True, scope="module")
def release_programs():
    """Modules share programs until those hold too many memory mappings."""
    yield
    if not MAPPINGS.exists() or MAPPINGS.read_bytes().count(b"\n") > MOST_MAPPINGS:
        jax.clear_caches()
        gc.unfreeze()
    gc.collect()
    gc.freeze()  # or each collection would walk every trace that is kept


@pytest.fixture
def retraced():
    """For a test that patches what is traced, or that other tests' programs would let pass."""
    with traces.apart():
        yield


@pytest.fixture
def uncached(retraced):
    """JAX's cache on disk is off, so XLA really runs, and writes its reports."""
    folder = jax.config.jax_compilation_cache_dir
    compilation_cache.set_cache_dir(None)
    compilation_cache.reset_cache()
    yield
    compilation_cache.set_cache_dir(folder)
    compilation_cache.reset_cache()


@pytest.fixture
def optimized(uncached):
    """Compiles as users do."""
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", True)


@pytest.fixture
def use_plan():
    """Makes this device take another's choices."""
    from jspec._internal import _device

    with contextlib.ExitStack() as stack:
        yield lambda plan: stack.enter_context(traces.returning(_device, "plan", plan))


@pytest.fixture
def calls(monkeypatch):
    """The (function, variant, NumPy arguments) of each program that the engine runs."""
    from jspec.engine.compile import ProgramCache  # only now: the settings above must come first

    seen, run = [], ProgramCache.run

    def watched(self, function, variant, *arguments, **static):
        if self.rehearsed is None:
            on_host = [x for x in arguments if isinstance(x, np.ndarray | np.generic)]
            seen.append((function, variant, on_host))
        return run(self, function, variant, *arguments, **static)

    monkeypatch.setattr(ProgramCache, "run", watched)
    return seen


@pytest.fixture
def dense(monkeypatch):
    """An `LLM` runs jspec's own models as it runs any other, on a dense KV cache."""
    monkeypatch.setattr("jspec.engine.passes.paged.reads_pages", lambda _: False)


@pytest.fixture(params=["dense", "paged"])
def either_cache(request):
    if request.param == "dense":
        request.getfixturevalue("dense")


@pytest.fixture
def compilations():
    """A list that grows by one whenever XLA compiles."""
    seen = []

    def listen(event, duration, **details):
        if event == COMPILED:
            seen.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)


@pytest.fixture
def races():
    """Fails the test if any kernel that it runs in the Mosaic GPU interpreter has a data race."""
    from jspec.pallas.launch import watch_for_races

    with watch_for_races() as found:
        yield found
    assert not found


@pytest.fixture
def rows_alike(monkeypatch):
    """Makes the Mosaic GPU interpreter's products sum every row in one order.

    It uses `np.matmul`, whose BLAS on some CPUs rounds a row according to its place in the matrix.
    """

    def matmul(left, right, dtype=None):
        return np.einsum("...ik,...kj->...ij", np.asarray(left, dtype), np.asarray(right, dtype))

    monkeypatch.setattr(np, "matmul", matmul)


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    from tests import tiny

    return tiny.save_checkpoint(tmp_path_factory.mktemp("target"))


@pytest.fixture(scope="session")
def draft_checkpoint(tmp_path_factory):
    from tests import tiny

    return tiny.save_checkpoint(tmp_path_factory.mktemp("draft"), noise=0.05)


@pytest.fixture
def as_a_user_with_tiny_models(checkpoint, monkeypatch, pytestconfig):
    """For the docs and the examples: every name of a model leads to the tiny checkpoint."""
    from jspec.models.checkpoints.source import Source

    locate = Source.__init__

    def locate_the_tiny_model(source, uri, *_):
        locate(source, uri if (Path(uri) / "adapter_config.json").exists() else checkpoint)

    monkeypatch.setattr(Source, "__init__", locate_the_tiny_model)
    monkeypatch.syspath_prepend(pytestconfig.rootpath / "examples")
    monkeypatch.setattr(sys, "argv", ["example"])
    with jax.numpy_rank_promotion("allow"):
        yield
