"""Hugging Face's language models, whose heads are tied to their tables."""

import warnings
from functools import partial
from unittest import mock

import lightning as L
import pytest
import torch

from lightning_shard.weight.remote.requests import Gather
from tests.libraries.parity import (
    Wrapper,
    assert_equal,
    assert_sharded,
    equals_ddp,
    every_layout,
    seeded,
    tables_of,
    train_sharded,
    train_with_ddp,
    trainer_for,
)
from tests.ranks import rank

VOCABULARY = 67
CLIPPING = {"gradient_clip_val": 0.5}  # below the norm of every step's gradient
adamw = partial(torch.optim.AdamW, lr=0.02, eps=1e-3, weight_decay=0.1)


def language_model(model, make_batch):
    assert model.get_output_embeddings().weight is model.get_input_embeddings().weight
    return Wrapper(model, lambda model, batch: model(**batch).loss, make_batch, adamw)


def gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    def make_batch(draw):
        tokens = draw(VOCABULARY, 3, 9)
        return {"input_ids": tokens, "labels": tokens}

    config = GPT2Config(
        vocab_size=VOCABULARY, n_positions=12, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
    )
    return language_model(GPT2LMHeadModel(config), make_batch)


def bert():
    """The tied table has a padding row, which only the head trains."""
    from transformers import BertConfig, BertForMaskedLM

    def make_batch(draw):
        tokens, masked = draw(VOCABULARY, 3, 9), draw(2, 3, 9).bool()
        tokens[:, -2:] = 0
        return {"input_ids": tokens.masked_fill(masked, 1), "labels": tokens.masked_fill(~masked, -100)}

    config = BertConfig(
        vocab_size=VOCABULARY,
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=16,
        max_position_embeddings=12,
    )
    return language_model(BertForMaskedLM(config), make_batch)


def t5():
    """Three Embeddings and the head share one weight, and the attention biases are tables too."""
    from transformers import T5Config, T5ForConditionalGeneration

    config = T5Config(
        vocab_size=VOCABULARY, d_model=16, d_kv=4, d_ff=16, num_layers=1, num_heads=4, decoder_start_token_id=0
    )
    return language_model(
        T5ForConditionalGeneration(config),
        lambda draw: {"input_ids": draw(VOCABULARY, 3, 9), "labels": draw(VOCABULARY, 3, 5)},
    )


def equals_ddp_without_a_gather(build, layout):
    with mock.patch.object(Gather, "run", side_effect=AssertionError("a table was gathered")):
        equals_ddp(build, layout, **CLIPPING)


@every_layout
@pytest.mark.parametrize("build", [gpt2, bert, t5])
def test_equals_ddp(ranks, build, layout):
    ranks(2).run(equals_ddp_without_a_gather, build, layout)


class SavePretrained(L.Callback):
    def __init__(self, directory):
        self.directory = directory

    def on_train_epoch_end(self, trainer, module):
        if trainer.is_global_zero:
            module.model.save_pretrained(self.directory)


def save_on_rank_zero(layout, directory):
    from safetensors.torch import load_file

    plain = train_with_ddp(gpt2, **CLIPPING).model
    if rank() == 0:
        plain.save_pretrained(directory / "plain")
    train_sharded(gpt2, layout, callbacks=[SavePretrained(directory / "sharded")], **CLIPPING)
    if rank() == 0:
        # The same keys too: a tied weight is written once.
        assert_equal(*(load_file(directory / name / "model.safetensors") for name in ("sharded", "plain")))
        assert_equal(type(plain).from_pretrained(directory / "sharded").state_dict(), plain.state_dict())


@every_layout
def test_save_pretrained_on_rank_zero_writes_whole_tables(ranks, layout, tmp_path):
    ranks(2).run(save_on_rank_zero, layout, tmp_path)


def resize_after_fit(layout):
    plain = train_with_ddp(gpt2, **CLIPPING).model
    trainer = train_sharded(gpt2, layout, **CLIPPING)
    model = trainer.lightning_module.model
    with pytest.raises(Exception, match=r"unshard\(\)"):
        model.resize_token_embeddings(VOCABULARY + 5)

    trainer.strategy.unshard()
    assert_equal(model.state_dict(), plain.state_dict())
    table = model.resize_token_embeddings(VOCABULARY + 5)
    assert table.weight.shape == (VOCABULARY + 5, 16)
    assert model.lm_head.weight is table.weight
    assert_equal({"rows": table.weight[:VOCABULARY]}, {"rows": plain.transformer.wte.weight})


@every_layout
def test_resizing_after_a_fit_asks_for_unshard(ranks, layout):
    ranks(2).run(resize_after_fit, layout)


class Resized(Wrapper):
    """Loads a pretrained model in `configure_model`, and gives it more tokens."""

    def __init__(self, directory, mean_resizing):
        like = gpt2()
        super().__init__(None, like.loss, like.make_batch, adamw)
        self.directory, self.mean_resizing = directory, mean_resizing

    def configure_model(self):
        from transformers import GPT2LMHeadModel

        if self.model is None:
            self.model = GPT2LMHeadModel.from_pretrained(self.directory).train()
            self.model.resize_token_embeddings(VOCABULARY + 5, mean_resizing=self.mean_resizing)


def resize_in_configure_model(layout, directory, mean_resizing):
    seeded(gpt2).model.save_pretrained(directory)  # only rank 0 writes
    torch.distributed.barrier()
    build = partial(Resized, directory, mean_resizing)
    plain = seeded(build)
    trainer_for(None, **CLIPPING).fit(plain)
    trainer = trainer_for(layout, **CLIPPING)
    trainer.fit(seeded(build))
    assert_sharded(trainer.strategy.plan, tables_of(plain), layout)
    assert_equal(trainer.strategy.full_state_dict(), plain.state_dict())


@pytest.mark.parametrize("mean_resizing", [True, False])
def test_a_pretrained_model_that_is_resized_in_configure_model_equals_ddp(ranks, mean_resizing, tmp_path):
    ranks(2).run(resize_in_configure_model, "row_wise", tmp_path, mean_resizing)


def build_in_configure_model(build):
    like = build()

    class Late(Wrapper):
        def configure_model(self):
            self.model = self.model or build().model

    late = partial(Late, None, like.loss, like.make_batch, adamw)
    plain = seeded(late)
    trainer_for(None, **CLIPPING).fit(plain)
    trainer = trainer_for("row_wise", **CLIPPING)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*built whole in host memory")
        trainer.fit(seeded(late))
    assert_equal(trainer.strategy.full_state_dict(), plain.state_dict())


@pytest.mark.parametrize("build", [gpt2, bert, t5])
def test_a_model_that_is_built_in_configure_model_equals_ddp(ranks, build):
    ranks(2).run(build_in_configure_model, build)
