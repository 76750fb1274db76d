"""Folders that transformers writes start a run, and those that `consolidate` writes open in transformers."""

import json
import warnings
from functools import partial

import lightning as L
import pytest
import safetensors.torch
import torch
from torch import nn

from lightning_shard import ShardedEmbeddingStrategy, WarmStart, cli, consolidate
from tests.legs import error_of
from tests.libraries.parity import Wrapper, assert_equal, tables_in, trainer_for, trainer_options
from tests.ranks import rank

VOCABULARY = 67
SIZES = {"vocab_size": VOCABULARY, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
sgd = partial(torch.optim.SGD, lr=0.1)


def llama(**settings):
    from transformers import LlamaConfig

    return LlamaConfig(**SIZES | {"intermediate_size": 24, "tie_word_embeddings": True} | settings)


def gpt2():
    from transformers import GPT2Config

    return GPT2Config(**SIZES, n_positions=12, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)


def gemma():
    from transformers import Gemma2Config

    return Gemma2Config(**SIZES, intermediate_size=24, num_key_value_heads=1, head_dim=8)


def qwen():
    """Its n-gram table is stored in parts, and its experts one by one."""
    from transformers import Qwen4ExpTextConfig

    return Qwen4ExpTextConfig(
        **SIZES,
        num_key_value_heads=1,
        head_dim=8,
        layer_types=["linear_attention"] * 2,
        linear_key_head_dim=4,
        linear_value_head_dim=4,
        linear_num_key_heads=2,
        linear_num_value_heads=2,
        moe_intermediate_size=8,
        shared_expert_intermediate_size=8,
        num_experts=11,
        num_experts_per_tok=2,
        hc_lowrank=4,
        ple_layer_ids=[1],
        heads_per_ngram=2,
        ngram_vocab_size_base=50,
        split_ngram_parts=12,
        eos_token_id=1,
    )


def build(config, seed=0):
    from transformers import AutoModelForCausalLM

    torch.manual_seed(seed)
    return AutoModelForCausalLM.from_config(config)


def load(folder):
    from transformers import AutoModelForCausalLM

    model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model


def save(model, folder, **options):
    model.save_pretrained(folder, **options)  # only rank 0 writes
    torch.distributed.barrier()


def make_batch(draw):
    tokens = draw(VOCABULARY, 3, 9)
    return {"input_ids": tokens, "labels": tokens, "use_cache": False}


def wrapped(model):
    return Wrapper(model, lambda model, batch: model(**batch).loss, make_batch, sgd)


class Late(Wrapper):
    def __init__(self, config):
        super().__init__(None, lambda model, batch: model(**batch).loss, make_batch, sgd)
        self.config = config

    def configure_model(self):
        self.model = self.model or build(self.config, seed=1)


def fine_tunes(make_config, how, shard_dense, folder):
    save(build(make_config()).bfloat16(), folder / "old", max_shard_size="4KB")
    plain = wrapped(build(make_config(), seed=1))
    plain.model.load_state_dict(load(folder / "old").state_dict())
    trainer_for(None).fit(plain)

    with torch.device("meta" if how == "meta" else "cpu"):
        module = Late(make_config()) if how == "late" else wrapped(build(make_config(), seed=1))
    strategy = ShardedEmbeddingStrategy(tables_in("row_wise"), shard_dense=shard_dense)
    trainer = L.Trainer(strategy=strategy, **trainer_options(callbacks=[WarmStart(folder / "old")]))
    trainer.fit(module)
    assert_equal(trainer.strategy.full_state_dict(), plain.state_dict())

    trainer.save_checkpoint(folder / "run.ckpt")
    if rank() == 0:
        cli.main(["consolidate", str(folder / "run.ckpt"), str(folder / "new"), "--max-shard-size=4KB"])
        served = load(folder / "new")
        assert_equal(served.state_dict(), plain.model.state_dict())
        assert served.config.architectures == [type(plain.model).__name__]
        weight_map = json.loads((folder / "new" / "model.safetensors.index.json").read_text())["weight_map"]
        assert ("lm_head.weight" in weight_map) != served.config.tie_word_embeddings


@pytest.mark.parametrize(
    ("make_config", "how", "shard_dense"),
    [
        (llama, "plainly", False),
        (llama, "late", True),
        (llama, "meta", True),
        (gpt2, "meta", True),
        (gemma, "meta", False),
        (gemma, "meta", True),
        (qwen, "late", False),
        (qwen, "meta", True),
    ],
)
def test_a_folder_is_fine_tuned_as_under_ddp_and_written_back(ranks, make_config, how, shard_dense, tmp_path):
    ranks(2).run(fine_tunes, make_config, how, shard_dense, tmp_path)


def started(model, *callbacks):
    """The weights after the warm start, by their names in `model`."""
    module = Wrapper(model, lambda model, _: sum(x.sum() for x in model.parameters()), make_batch, partial(sgd, lr=0))
    trainer = trainer_for("row_wise", callbacks=list(callbacks), max_steps=1)
    trainer.fit(module)
    return {key.removeprefix("model."): value for key, value in trainer.strategy.full_state_dict().items()}


def rewrite(folder, change):
    if rank() == 0:
        file = folder / "model.safetensors"
        state = {change(key): value.clone() for key, value in safetensors.torch.load_file(file).items()}
        state.pop(None, None)
        safetensors.torch.save_file(state, file, {"format": "pt"})
    torch.distributed.barrier()


def finds_names(folder):
    old = build(llama())
    save(old, folder / "whole")
    save(old.model, folder / "body")
    assert_equal(started(build(llama(), 1), WarmStart(folder / "body")), old.state_dict(), 0)
    assert_equal(started(build(llama(), 1).model, WarmStart(folder / "whole")), old.model.state_dict(), 0)

    def towers():
        return nn.ModuleDict({name: build(llama(), 1).model for name in ("query", "text")})

    assert "several modules: 'model.query', 'model.text'" in error_of(started, towers(), WarmStart(folder / "whole"))
    callbacks = [WarmStart(folder / "whole", rename={"": f"model.{name}"}) for name in ("query", "text")]
    assert_equal(started(towers(), *callbacks), nn.ModuleDict({"query": old.model, "text": old.model}).state_dict(), 0)

    rewrite(folder / "whole", lambda key: key.replace("model.", "model.language_model."))
    assert_equal(started(build(llama(), 1), WarmStart(folder / "whole" / "model.safetensors")), old.state_dict(), 0)


def test_the_folders_model_may_have_more_or_less_around_it(ranks, tmp_path):
    ranks(2).run(finds_names, tmp_path)


def skips_nothing(folder):
    from transformers import BertConfig, BertForMaskedLM, BertForSequenceClassification, MixtralConfig

    bert = BertForMaskedLM(BertConfig(**SIZES, intermediate_size=16))
    nn.init.normal_(bert.bert.embeddings.LayerNorm.weight)
    save(bert, folder / "bert")
    rewrite(folder / "bert", lambda key: key.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"))
    state = started(BertForSequenceClassification(bert.config), WarmStart(folder / "bert"))
    expected = bert.bert.state_dict(prefix="bert.")
    assert_equal({key: state[key] for key in expected}, expected, 0)

    mixtral = build(MixtralConfig(**SIZES, intermediate_size=8, num_key_value_heads=1))
    save(mixtral, folder / "mixtral")
    assert "save_original_format=False" in error_of(started, build(mixtral.config), WarmStart(folder / "mixtral"))
    save(mixtral, folder / "mixtral", save_original_format=False)
    assert_equal(started(build(mixtral.config, 1), WarmStart(folder / "mixtral")), mixtral.state_dict(), 0)

    save(build(qwen()), folder / "qwen")
    rewrite(folder / "qwen", lambda key: None if "shard_11." in key else key)
    assert "Some are missing" in error_of(started, build(qwen()), WarmStart(folder / "qwen"))


def test_weights_in_another_form_are_converted_or_refused(ranks, tmp_path):
    ranks(2).run(skips_nothing, tmp_path)


def checks_sizes(folder):
    old = build(llama(num_key_value_heads=1, tie_word_embeddings=False))
    save(old, folder)
    error = error_of(started, build(llama(tie_word_embeddings=False)), WarmStart(folder))
    assert "k_proj.weight' has shape (16, 16) in the model and (8, 16) in the folder" in error

    deeper = build(llama(num_key_value_heads=1, tie_word_embeddings=False, num_hidden_layers=3))
    with pytest.warns(UserWarning, match="Nothing in the folder is loaded into 'model.model.layers.2"):
        started(deeper, WarmStart(folder))

    config = llama(num_key_value_heads=1, tie_word_embeddings=False, vocab_size=VOCABULARY + 3)
    state = started(build(config, 1), WarmStart(folder))
    assert_equal({key: value[:VOCABULARY] for key, value in state.items()}, old.state_dict(), 0)


def test_only_the_vocabulary_may_be_larger_than_the_folders(ranks, tmp_path):
    ranks(2).run(checks_sizes, tmp_path)


def replaces_configs(folder):
    for name, width in (("narrow", 8), ("wide", 24)):
        module = wrapped(build(llama(intermediate_size=width)))
        module.register_buffer("count", torch.ones(()))
        trainer = trainer_for("row_wise", max_steps=1)
        trainer.fit(module)
        trainer.save_checkpoint(folder / name)

    with pytest.warns(UserWarning, match="gets the module 'model', and not 'count'"):
        consolidate(folder / "narrow", folder / "out", max_shard_size="5GB")
    for name, width in (("wide", 24), ("narrow", 8), ("narrow", 8)):
        with warnings.catch_warnings(action="error"):
            consolidate(folder / name, folder / "out", max_shard_size="4KB", module="model")
        assert load(folder / "out").config.intermediate_size == width


def test_a_folder_that_is_written_again_gets_the_new_config(ranks, tmp_path):
    ranks(1).run(replaces_configs, tmp_path)
