import jax
import pytest

from tests.compiled_step import compile_step

pytestmark = [pytest.mark.compile, pytest.mark.usefixtures("optimized")]


@pytest.mark.parametrize(("kind", "passes"), [("eagle3", 6), ("dspark", 1), ("selector", 1)])
def test_a_step_on_an_h100_has_no_loop_of_unknown_length_and_copies_no_cache(kind, passes):
    with jax.default_matmul_precision(None):
        step = compile_step("H100", rows=1, nodes=32, head=kind)
    launched = [one for one in step.program.launches("temperature") if "DraftHead" in one.scope]
    kernels = [one.scope for one in launched if "mosaic_gpu" in one.line]
    assert sum("jspec_tree_attention" in scope for scope in kernels) == passes
    assert not step.cache_copies
