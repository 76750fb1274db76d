"""Hugging Face's large language models, tiny and unchanged, with gradient checkpointing and `shard_dense=True`."""

import lightning as L
import pytest
import torch
from torch.distributed.fsdp import FSDPModule

from tests.fabric.loops import ending, make_fabric
from tests.libraries.parity import assert_sharded, drawer, seeded, tables_in, tables_of
from tests.models import assert_same, fit, train_plainly
from tests.whole import calling, gathering

VOCABULARY = 67
STEPS = 3
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 16,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 8,
    "initializer_range": 0.2,
}


def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    return LlamaForCausalLM(LlamaConfig(**SIZES, num_hidden_layers=2, intermediate_size=24, tie_word_embeddings=True))


def gemma():
    """It caps the logits of its tied head, has a second table for all layers, and shares keys between layers."""
    from transformers import Gemma3nForCausalLM, Gemma3nTextConfig

    config = Gemma3nTextConfig(
        **SIZES,
        num_hidden_layers=3,
        layer_types=["sliding_attention", "full_attention", "full_attention"],
        num_kv_shared_layers=1,
        sliding_window=4,
        intermediate_size=24,
        vocab_size_per_layer_input=VOCABULARY,
        hidden_size_per_layer_input=4,
        laurel_rank=4,
        final_logit_softcapping=2.0,
    )
    return Gemma3nForCausalLM(config)


def qwen():
    """Its table of n-grams is inside a decoder layer, and so inside a block and a region."""
    from transformers import Qwen4ExpForCausalLM, Qwen4ExpTextConfig

    config = Qwen4ExpTextConfig(
        **SIZES,
        num_hidden_layers=2,
        layer_types=["linear_attention", "indexed_attention"],
        linear_key_head_dim=4,
        linear_value_head_dim=4,
        linear_num_key_heads=2,
        linear_num_value_heads=2,
        moe_intermediate_size=8,
        shared_expert_intermediate_size=8,
        num_experts=4,
        num_experts_per_tok=2,
        hc_count=2,
        hc_lowrank=4,
        ple_layer_ids=[1],
        heads_per_ngram=2,
        ngram_vocab_size_base=50,
        make_ngram_vocab_size_divisible_by=8,
        indexer_n_heads=2,
        indexer_kv_heads=1,
        indexer_head_dim=8,
        indexer_budget=4,
        indexer_compress_ratio=2,
        eos_token_id=1,
    )
    return Qwen4ExpForCausalLM(config)


class Language(L.LightningModule):
    def __init__(self, build):
        super().__init__()
        self.model = seeded(build)

    def loss(self, tokens):
        return self.model(input_ids=tokens, labels=tokens, use_cache=False).loss

    def training_step(self, batch, batch_idx):
        return self.loss(batch)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.01, eps=1e-2, weight_decay=0.1)


def tokens(rank, step):
    return drawer(1000 * step + rank)(VOCABULARY, 2 + rank, 9)


def fit_large(module, is_reentrant=False, **options):
    module.model.gradient_checkpointing_enable({"use_reentrant": is_reentrant})
    tables = tables_of(module)
    layers = module.model.model.layers
    calls = []
    layers[0].mlp.register_forward_pre_hook(lambda *_: calls.append(None))
    with gathering(is_allowed=False):
        trainer = fit(module, tables_in("row_wise"), STEPS, tokens, {"shard_dense": True}, **options)
    assert_sharded(trainer.strategy.plan, tables, "row_wise")
    assert all(isinstance(layer, FSDPModule) for layer in layers)
    assert len(calls) == 2 * STEPS  # it was recomputed
    return trainer


def equals_one_process(build, is_reentrant):
    assert_same(fit_large(Language(build), is_reentrant), train_plainly(Language(build), STEPS, tokens))


# In plain torch too, a reentrant region loses the gradients of the keys that Gemma's layers share.
@pytest.mark.parametrize(
    ("build", "is_reentrant"), [(llama, False), (llama, True), (gemma, False), (qwen, False), (qwen, True)]
)
def test_equals_one_plain_process(ranks, build, is_reentrant):
    ranks(2).run(equals_one_process, build, is_reentrant)


def assert_drawn_alike(actual, expected):
    for name, values in expected.items():
        if not values.is_floating_point() or len(values.unique()) == 1:
            assert torch.equal(actual[name], values), name
        elif values.numel() >= 64:
            assert 0.6 < actual[name].std() / values.std() < 1.6, name
            first, second = actual[name].flatten().tensor_split(2)
            assert not torch.equal(first, second), f"The ranks have drawn the same shard of {name}."


def from_meta(build):
    with torch.device("meta"):
        module = Language(build)
    first_values = {}
    callback = calling(on_train_start=lambda module: first_values.update(module.trainer.strategy.full_state_dict()))
    trainer = fit_large(module, callbacks=[callback])

    reference = Language(build)  # with the right values in the buffers that no state dict holds
    assert_drawn_alike(first_values, reference.state_dict())
    reference.load_state_dict(first_values)
    assert_same(trainer, train_plainly(reference, STEPS, tokens))


@pytest.mark.parametrize("build", [llama, gemma, qwen])
def test_a_model_on_the_meta_device_is_initialised_as_the_library_would(ranks, build):
    ranks(2).run(from_meta, build)


def first_values_of_modernbert(shard_dense):
    from transformers import ModernBertConfig, ModernBertForMaskedLM

    special = dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"], 0)
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 2, "intermediate_size": 24}
    with torch.device("meta"):
        model = ModernBertForMaskedLM(ModernBertConfig(vocab_size=VOCABULARY, **sizes, **special))
    fabric = make_fabric(strategy={"shard_dense": shard_dense})
    torch.manual_seed(0)
    fabric.setup(model)
    return fabric.strategy.full_state_dict()


def initialises_children():
    torch.testing.assert_close(first_values_of_modernbert(True), first_values_of_modernbert(False), atol=0, rtol=0)


def test_a_layer_that_its_parent_initialises_gets_the_values_that_it_has_without_blocks(ranks):
    ranks(2).run(ending, initialises_children)
