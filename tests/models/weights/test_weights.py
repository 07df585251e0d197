import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import nnx, traverse_util
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jspec
from jspec.models import from_function, with_params
from tests import tiny

LAYERS = 12  # as strings, "10" and "11" sort before "2"


def assert_same_weights(got, expected):
    assert jax.tree.structure(got) == jax.tree.structure(expected)
    for ours, theirs in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)


def as_dict(model):
    return nnx.to_pure_dict(nnx.state(model))


def flat(model, separator):
    weights = traverse_util.flatten_dict(as_dict(model))
    return {separator.join(map(str, path)): np.asarray(w) for path, w in weights.items()}


def wrapped(params):
    return from_function(lambda _, tokens: jnp.zeros((*tokens.shape, 2)), params)


@pytest.mark.parametrize("saved", [as_dict, nnx.state])
def test_weights_restored_with_orbax_land_in_their_own_layers(saved, tmp_path):
    model, trained = tiny.decoder(layers=LAYERS), tiny.decoder(1, layers=LAYERS)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "step", saved(trained))
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "step")
    assert_same_weights(with_params(model, restored), trained)


FORMS = {
    "dotted names": lambda model: flat(model, "."),
    "slashed names": lambda model: flat(model, "/"),
    "tuples as keys": lambda model: traverse_util.flatten_dict(as_dict(model)),
    "wrappers": lambda model: {"state": {"params": flat(model, ".")}},
    "a list": jax.tree.leaves,
    "a flat state": lambda model: nnx.to_flat_state(nnx.state(model)),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_the_weights_gives_the_same_model(form):
    model, trained = tiny.decoder(layers=LAYERS), tiny.decoder(1, layers=LAYERS)
    swapped = with_params(model, FORMS[form](trained))
    assert_same_weights(swapped, trained)
    assert all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(swapped))


def test_a_mismatch_names_both_sides():
    model = tiny.decoder()
    weights = flat(model, ".")
    renamed = {name.replace("blocks.1.mlp.up", "blocks.1.mlp.uq"): w for name, w in weights.items()}
    with pytest.raises(ValueError, match=r"lacks weight blocks\.1\.mlp\.up.*unknown.*mlp\.uq"):
        with_params(model, renamed)
    with pytest.raises(ValueError, match="unknown weight lora"):
        with_params(model, weights | {"lora": weights["head"]})
    with pytest.raises(ValueError, match=r"float32\[24, 16\], but the given head is int32"):
        with_params(model, weights | {"head": np.int32(weights["head"])})
    with pytest.raises(ValueError, match=r"the given head is float32\[16, 24\]"):
        with_params(model, weights | {"head": weights["head"].T})
    del weights["head"]
    with pytest.raises(ValueError, match="lacks weight head"):
        with_params(model, weights)


def test_order_counts_only_where_it_goes_against_no_name():
    one, two = np.float32([1]), np.float32([2])
    named = wrapped({"first": {"w": one}, "second": {"w": one}})
    assert with_params(named, [{"w": one}, {"w": two}]).params["second"]["w"] == 2
    with pytest.raises(ValueError, match="unknown"):
        with_params(named, {"first": {"w": one}, "other": {"w": two}})
    listed = wrapped([one] * LAYERS)
    by_number = {str(n): np.float32([n]) for n in range(LAYERS)}
    assert np.ravel(with_params(listed, by_number).params).tolist() == list(range(LAYERS))
    with pytest.raises(ValueError, match="layer_0"):
        with_params(listed, {f"layer_{n}": weight for n, weight in by_number.items()})
    assert with_params(wrapped((one, one)), {"a": one, "b": two}).params == (1, 2)


def test_floats_are_cast_to_the_models_type():
    narrow = jax.tree.map(lambda w: np.asarray(w).astype(jnp.bfloat16), tiny.decoder(1))
    widened = jax.tree.map(lambda w: w.astype(np.float32), narrow)
    assert_same_weights(with_params(tiny.decoder(), narrow), widened)


def test_whole_arrays_go_to_the_devices_of_the_weights_they_replace():
    split = NamedSharding(Mesh(jax.devices("cpu")[:2], "model"), PartitionSpec("model"))
    model = wrapped(jax.device_put(np.zeros(4, np.float32), split))
    ones = np.ones(4, np.float32)
    for whole in (ones, jnp.asarray(ones), jax.device_put(ones, jax.devices("cpu")[3])):
        assert with_params(model, whole).params.sharding == split
    replicated = jax.device_put(ones, split.update(spec=PartitionSpec()))
    assert with_params(model, replicated).params is replicated
    assert with_params(wrapped(jnp.zeros(4)), replicated).params is replicated


def donated(model):
    copy = jax.tree.map(jnp.copy, model)
    jax.jit(lambda weights: jax.tree.map(jnp.negative, weights), donate_argnums=0)(copy)
    return copy


def test_an_llm_refuses_unusable_weights_and_keeps_its_own():
    model, other = tiny.decoder(), tiny.decoder(1)
    head = jspec.heads.create(tiny.KEY, model, "eagle3")
    llm = jspec.LLM(model, tokenizer=tiny.Ids(), draft_model_uri=head)
    refusals = [
        (
            tiny.edited(other, head=other.head[...].at[3, 4].set(np.inf)),
            None,
            r"params\.head.* NaN",
        ),
        (other, jax.tree.map(lambda weight: weight * np.nan, head), r"weight head\..* holds NaN"),
        (donated(other), None, "of params were deleted, most likely by being donated"),
        ("runs/step-7", None, "not the name or folder 'runs/step-7', since this model was not"),
        (other, "runs/head", "not the name or folder 'runs/head'"),
    ]
    for params, head_params, message in refusals:
        with pytest.raises((ValueError, TypeError), match=message):
            llm.set_params(params, head=head_params)
    assert_same_weights(llm.model, model)
    assert_same_weights(llm.speculative_sampling.draft_model_uri, head)
    assert llm.stats().weight_version == 0


def test_weights_must_be_finite_in_the_models_type_unless_its_own_were_not():
    mask = jnp.array([0, -np.inf])
    llm = jspec.LLM(wrapped({"mask": mask, "w": jnp.ones(2, jnp.float16)}), tokenizer=tiny.Ids())
    llm.set_params({"mask": mask, "w": jnp.full(2, 6e4)})
    with pytest.raises(ValueError, match="w holds NaN or infinity"):
        llm.set_params({"mask": mask, "w": jnp.full(2, 7e4)})


def test_a_model_that_was_donated_is_named(checkpoint, tmp_path):
    model = donated(jspec.models.load(checkpoint))
    uses = [
        lambda: jspec.LLM(model, tokenizer=tiny.Ids()),
        lambda: jspec.models.save(model, tmp_path),
        lambda: jspec.generate(tiny.KEY, model, np.ones((1, 3), np.int32), max_new_tokens=2),
    ]
    for use in uses:
        with pytest.raises(ValueError, match="were deleted, most likely by being donated"):
            use()


@pytest.mark.parametrize("backend", ["auto", "jnp"])
def test_an_llm_whose_weights_were_donated_says_so_until_it_gets_new_ones(backend):
    model = jax.tree.map(jnp.copy, tiny.decoder())
    llm = jspec.LLM(model, tokenizer=tiny.Ids(), drafter=None, backend=backend)
    model = jax.jit(lambda weights: weights, donate_argnums=0)(llm.model)
    for use in lambda: llm.generate([1, 2], 3), lambda: llm.score([1], [2]), llm.warmup:
        with pytest.raises(ValueError, match="were deleted, most likely by being donated"):
            use()
    llm.set_params(model)
    assert llm.complete([1, 2], 3) == tiny.plain(model, [1, 2], 3)


def test_functions_strings_and_numbers_among_the_leaves_may_be_left_out():
    def network(seed):
        weight = np.full((2, 2), seed, np.float32)
        return {"mlp": eqx.nn.Lambda(jax.nn.relu), "w": weight, "depth": seed, "name": "net"}

    model, trained = network(0), network(1)
    arrays = eqx.filter(trained, eqx.is_array)
    for params, depth in ((trained, 1), (arrays, 0), (jax.tree.leaves(arrays), 0)):
        swapped = with_params(model, params)
        assert swapped["w"] is trained["w"] and swapped["mlp"].fn is jax.nn.relu
        assert (swapped["depth"], swapped["name"]) == (depth, "net")
