"""Qwen3.5's MTP layer and Gemma 4's assistant, against the layers of transformers."""

import copy

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import jspec
from jspec.engine.drafts.speculation import drafter_names
from jspec.heads.targets import hidden_states
from jspec.models import CheckpointError
from tests import tiny
from tests.heads.test_oracles import Reciting, assert_close, assert_decodes_as, run_chains
from tests.models.checkpoints import test_architectures as made
from tests.models.checkpoints.test_architectures import torch, transformers
from tests.models.test_families import greedy

TEXT = np.random.default_rng(0).integers(3, 47, 40).astype(np.int32)
ROOTS, DEPTH = np.arange(1, 30, dtype=np.int32), 3


class RecitingWithItsCache(Reciting):
    @property
    def cache_axes(self):
        return self.model.cache_axes

    def keep_path(self, cache, path):
        return self.model.keep_path(cache, path)


def assert_chains_equal(logits, head, target):
    taps = hidden_states(target, TEXT[None], taps=head.taps)
    assert_close(run_chains(head, target, TEXT[None], taps, ROOTS[None], depth=DEPTH)[0][0], logits)


def assert_drafts_equal(logits, head, target):
    oracle = {"tokens": TEXT, "roots": ROOTS, "logits": logits}
    assert_decodes_as(oracle, head, RecitingWithItsCache(target, TEXT))


def with_mtp(name, folder):
    """A checkpoint, its MTP layer, and the model, which ignores that layer's tensors."""
    model = made.make(name, folder)
    kinds = type(model.model.layers[1]), type(model.model.norm)
    layer = transformers.modeling_layers.MtpLayer(model.config, *kinds, 1).eval()
    names = {"enorm": "pre_fc_norm_embedding", "hnorm": "pre_fc_norm_hidden", "eh_proj": "fc"}
    names |= {"mtp_block": "layers.0", "post_norm": "norm"}
    tensors = load_file(folder / "model.safetensors")
    for name, weight in layer.named_parameters():
        part, _, rest = name.partition(".")
        tensors[f"mtp.{names[part]}.{rest}"] = weight.data.normal_(0, 0.3).numpy()
    save_file(tensors, folder / "model.safetensors")
    return model, layer


@torch.no_grad()
def mtp_logits(model, layer):
    text = torch.tensor(TEXT[None]).long()
    final, logits = model.model(text).last_hidden_state, np.zeros((len(ROOTS), DEPTH, 50))
    for root in ROOTS:
        states = final[:, :root]
        for level in range(DEPTH):
            count = root + level
            positions, embedded = torch.arange(count)[None], model.model.embed_tokens(text)
            mask = torch.full((1, 1, count, count), -torch.inf).triu(1)
            rotation = model.model.rotary_emb(states, positions)
            output = layer(embedded[:, 1 : count + 1], states, rotation, mask, positions, None)
            states = torch.cat([states, output[:, -1:]], 1)
            logits[root - 1, level] = model.lm_head(output[0, -1])
    return logits


@pytest.mark.many_cases
@pytest.mark.parametrize(
    ("name", "compare"), [("qwen3.5", assert_drafts_equal), ("qwen3.5 moe", assert_chains_equal)]
)
def test_the_mtp_layer_equals_the_oracle(name, compare, tmp_path):
    logits = mtp_logits(*with_mtp(name, tmp_path))
    target = jspec.models.load(tmp_path)
    compare(logits, jspec.heads.load(tmp_path, target), target)


def drafters_of(folder, **settings):
    return drafter_names(
        jspec.LLM(folder, tokenizer=tiny.Ids(), **settings).speculative_sampling.drafter
    )


@pytest.mark.slow
def test_an_llm_drafts_with_the_mtp_layer_unless_it_is_absent_or_unusable(tmp_path):
    reference, _ = with_mtp("qwen3.5", tmp_path)
    llm = jspec.LLM(tmp_path, tokenizer=tiny.Ids(), tune=False)
    head = llm.speculative_sampling.drafter.drafters[-1].head
    assert llm.complete(TEXT[:5], 12, eos_ids=[]) == greedy(reference, TEXT[:5], 12)
    assert drafters_of(tmp_path, drafter=jspec.drafters.Ngram()) == ["Ngram"]
    assert drafters_of(tmp_path, k=3) == ["DraftHead"]
    with pytest.raises(ValueError, match="not MTP layers"):
        jspec.heads.save(head, tmp_path / "head")
    with pytest.raises(ValueError, match=r"would be lost, such as mtp\."):
        jspec.models.save(llm.model, tmp_path)

    jspec.models.save(llm.model, tmp_path / "without")
    assert drafters_of(tmp_path / "without") == ["Ngram", "Recycle"]
    with pytest.raises(ValueError, match="give draft_model_uri too"):
        drafters_of(tmp_path / "without", k=3)
    path = tmp_path / "model.safetensors"
    save_file(load_file(path) | {"mtp.layers.1.input_layernorm.weight": np.ones(32)}, path)
    with pytest.warns(RuntimeWarning, match=r"without the MTP layer.*unknown tensor layers\.1"):
        assert drafters_of(tmp_path) == ["Ngram", "Recycle"]


def assistant_for(name, folder, changes=None, **settings):
    kind, layers = made.ARCHITECTURES[name]
    kind = kind.replace("text", "assistant")
    made.require(kind)
    text = made.SMALL | layers | made.MIXED | {"hidden_size": 16, "num_hidden_layers": 2}
    text |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
    text |= {"use_double_wide_mlp": False, "num_kv_shared_layers": 2} | (changes or {})
    config = transformers.AutoConfig.for_model(
        kind, text_config=copy.deepcopy(text), backbone_hidden_size=32, **settings
    )
    assistant = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    if assistant.masked_embedding is not None:
        assistant.masked_embedding.token_ordering.copy_(torch.randperm(50))
    return made.randomized(assistant, folder)


@torch.no_grad()
def assistant_logits(model, assistant):
    text, logits = torch.tensor(TEXT[None]).long(), np.zeros((len(ROOTS), DEPTH, 50))
    seen = model.model(text, return_shared_kv_states=True, use_cache=False)
    for root in ROOTS:
        lent = {
            kind: [x[:, :, :root] for x in pair] for kind, pair in seen.shared_kv_states.items()
        }
        state, position = seen.last_hidden_state[:, root - 1, None], torch.tensor([[root]])
        for level in range(DEPTH):
            inputs = torch.cat([model.model.embed_tokens(text[:, root + level, None]), state], -1)
            output = assistant(inputs_embeds=inputs, position_ids=position, shared_kv_states=lent)
            state, logits[root - 1, level] = output.last_hidden_state, output.logits[0, 0]
    if assistant.masked_embedding is not None:  # it gives unscored tokens one low logit
        logits[logits == logits.min(-1, keepdims=True)] = -np.inf
    return logits


CLUSTERS = {"use_ordered_embeddings": True, "num_centroids": 10, "centroid_intermediate_top_k": 4}


@pytest.mark.many_cases
@pytest.mark.parametrize(
    ("name", "settings", "compare"),
    [("gemma4", CLUSTERS, assert_drafts_equal), ("gemma4 unified", {}, assert_chains_equal)],
)
def test_the_assistant_equals_the_oracle(name, settings, compare, tmp_path):
    model, folder = made.make(name, tmp_path), tmp_path / "assistant"
    logits = assistant_logits(model, assistant_for(name, folder, **settings))
    llm = jspec.LLM(tmp_path, tokenizer=tiny.Ids(), draft_model_uri=folder)
    compare(logits, llm.speculative_sampling.drafter.drafters[-1].head, llm.model)


@pytest.mark.slow
def test_an_assistant_drafts_alike_where_a_mesh_repeats_the_key_heads(tmp_path):
    made.make("gemma4", tmp_path)
    assistant_for("gemma4", folder := tmp_path / "assistant")

    def drafts(mesh):
        settings = {"draft_model_uri": folder, "k": 2, "scheduler": 0, "backend": "jnp"}
        llm = jspec.LLM(tmp_path, tokenizer=tiny.Ids(), mesh=mesh, **settings)
        result = llm.generate(TEXT[:9], 6, eos_ids=[], draft_trees=True)
        assert mesh is None or llm.model.config.kv_heads < mesh.size <= llm.model.config.heads
        return result.token_ids, str(result.draft_trees)

    assert drafts(jax.sharding.Mesh(jax.devices(), "model")) == drafts(None)


def test_an_assistant_that_does_not_suit_its_target_is_refused(tmp_path):
    made.make("gemma4", tmp_path)
    target, folder = jspec.models.load(tmp_path), tmp_path / "assistant"
    assistant_for("gemma4", folder, {"global_head_dim": 32})
    with pytest.raises(CheckpointError, match=r"count and size \(2, 32\) from layer 2"):
        jspec.heads.load(folder, target)
    with pytest.raises(CheckpointError, match="the target is no Gemma 4"):
        jspec.heads.load(folder, tiny.decoder())
    with pytest.raises(CheckpointError, match="is a draft head"):
        jspec.models.load(folder)

    assistant_for("gemma4", folder, **CLUSTERS)
    with pytest.raises(ValueError, match="no loss for its clusters"):
        jspec.heads.loss(jspec.heads.load(folder, target), target, TEXT[None], TEXT[None])
    path = folder / "model.safetensors"
    save_file(load_file(path) | {"masked_embedding.token_ordering": np.zeros(50, int)}, path)
    with pytest.raises(CheckpointError, match="must list each token once"):
        jspec.heads.load(folder, target)
