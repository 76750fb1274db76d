"""examples/language_model.py, on a tiny model in a local folder."""

import re

import pytest
import torch

from tests.examples import printed
from tests.libraries.test_folders import build, llama, load

WORDS = [f"word{number}" for number in range(20)]


def write_model(folder):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    tokenizer = Tokenizer(models.WordLevel({word: number for number, word in enumerate(WORDS)}, WORDS[0]))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    model = build(llama(initializer_range=0.2)).bfloat16()
    model.generation_config.max_new_tokens = 7
    model.save_pretrained(folder, max_shard_size="4KB")


def loss_of(folder):
    """On the one passage that the text repeats."""
    from transformers import AutoTokenizer

    model = load(folder).float()
    assert model.generation_config.max_new_tokens == 7
    tokens = torch.tensor([AutoTokenizer.from_pretrained(folder)(" ".join(WORDS))["input_ids"]])
    return model(tokens, labels=tokens).loss.item()


def fine_tune(arguments):
    from language_model import main

    main(arguments)


def test_the_loss_falls_from_that_of_the_old_folder_to_that_of_the_new_one(ranks, tmp_path):
    old, new, text = (tmp_path / name for name in ("old", "new", "text.txt"))
    text.write_text(" ".join(WORDS * 24))
    ranks(1).run(write_model, old)
    arguments = [f"--model={old}", f"--output={new}", f"--data={text}", "--length=20", "--learning-rate=0.01"]
    output = ranks(2).run(printed, tmp_path, fine_tune, [*arguments, "--steps=8"])[0]

    first, middle, last = map(float, re.findall(r"held-out loss (\S+)", output))
    assert first > middle > last
    assert ranks(1).run(loss_of, old) == [pytest.approx(first, abs=1e-3)]
    assert ranks(1).run(loss_of, new) == [pytest.approx(last, abs=1e-3)]
