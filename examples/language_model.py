"""Fine-tune a pretrained language model that no rank ever holds whole, and write it as a Hugging Face folder.

    python examples/language_model.py --output tuned
    python examples/language_model.py --output tuned --model distilbert/distilgpt2 --data book.txt

The token table is split by rows, and FSDP2 shards the decoder layers. It needs `pip install transformers`.
"""

import argparse
import tempfile
import warnings
from collections.abc import Sequence
from pathlib import Path
from pydoc_data.topics import topics

import lightning as L
import torch
from huggingface_hub import snapshot_download
from torch import Tensor
from torch.utils.data import DataLoader
from torchmetrics import MeanMetric
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from lightning_shard import ShardedEmbeddingStrategy, WarmStart, consolidate

HELD_OUT = 16  # passages


class LanguageModel(L.LightningModule):
    def __init__(self, folder: Path, learning_rate: float) -> None:
        super().__init__()
        self.learning_rate = learning_rate
        self.held_out_loss = MeanMetric()
        config = AutoConfig.from_pretrained(folder)
        with torch.device("meta"):  # no memory yet: `WarmStart` reads each rank's part of the weights
            self.model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
        self.model.gradient_checkpointing_enable()
        if (folder / "generation_config.json").exists():  # to be written to the new folder
            self.model.generation_config = GenerationConfig.from_pretrained(folder)

    def training_step(self, tokens: Tensor) -> Tensor:
        return self.model(input_ids=tokens, labels=tokens, use_cache=False).loss  # tokens: [batch, length]

    def validation_step(self, tokens: Tensor) -> None:
        self.held_out_loss.update(self.training_step(tokens), weight=len(tokens))

    def on_validation_epoch_end(self) -> None:
        self.print(f"Step {self.global_step}: held-out loss {self.held_out_loss.compute():.3f}")
        self.held_out_loss.reset()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=self.learning_rate)


def folder_of(model: str) -> Path:
    if Path(model).is_dir():
        return Path(model)
    return Path(snapshot_download(model, allow_patterns=["*.json", "*.txt", "*.model", "*.jinja", "*.safetensors"]))


def cut_into_passages(tokens: list[int], length: int) -> Tensor:
    """[passages, length], in a random order that is the same on all ranks."""
    count = len(tokens) // length
    passages = torch.tensor(tokens[: count * length]).view(count, length)
    return passages[torch.randperm(count, generator=torch.Generator().manual_seed(0))]


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--output", type=Path, required=True, help="the folder to write")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the hub, or a folder")
    parser.add_argument("--data", type=Path, help="a UTF-8 text file (default: the reference text of Python's `help`)")
    parser.add_argument("--steps", type=int, default=20, help="(default: 20)")
    parser.add_argument("--length", type=int, default=64, help="tokens in a passage (default: 64)")
    parser.add_argument("--batch-size", type=int, default=2, help="passages for each rank (default: 2)")
    parser.add_argument("--learning-rate", type=float, default=1e-4, help="(default: 0.0001)")
    parser.add_argument("--devices", type=int, default=2, help="CPU ranks (default: 2)")
    args = parser.parse_args(argv)
    if min(args.steps, args.batch_size, args.devices) < 1 or args.length < 2:
        parser.error("--steps, --batch-size and --devices must be at least 1, and --length at least 2.")
    try:
        text = args.data.read_text(encoding="utf-8-sig") if args.data else "\n".join(topics.values())
    except (OSError, UnicodeError) as error:
        parser.error(f"Cannot read {args.data} as UTF-8 text: {error}")
    try:
        folder = folder_of(args.model)
        tokenizer = AutoTokenizer.from_pretrained(folder)
    except (OSError, ValueError) as error:
        parser.error(f"{args.model} is no model's folder, and no model on the hub that can be reached: {error}")
    passages = cut_into_passages(tokenizer(text, verbose=False)["input_ids"], args.length)
    if len(passages) <= HELD_OUT:
        parser.error(f"The text has {len(passages)} passages of {args.length} tokens, and needs over {HELD_OUT}.")

    warnings.filterwarnings("ignore", ".*does not have many workers")  # the data is already in memory
    warnings.filterwarnings("ignore", ".*LeafSpec")  # Lightning's own use of a name that torch has deprecated
    torch.manual_seed(0)
    trainer = L.Trainer(
        strategy=ShardedEmbeddingStrategy(tables={"*": {"sharding": "row_wise"}}, shard_dense=True),
        callbacks=[WarmStart(folder)],
        accelerator="cpu",
        devices=args.devices,
        max_steps=args.steps,
        gradient_clip_val=1.0,
        num_sanity_val_steps=-1,  # which gives the pretrained model's loss
        val_check_interval=max(1, args.steps // 2),
        check_val_every_n_epoch=None,
        logger=False,
        enable_checkpointing=False,
        enable_model_summary=False,
        enable_progress_bar=False,
    )
    training = DataLoader(passages[HELD_OUT:], args.batch_size, shuffle=True)
    trainer.fit(LanguageModel(folder, args.learning_rate), training, DataLoader(passages[:HELD_OUT], args.batch_size))

    with tempfile.TemporaryDirectory() as scratch:
        checkpoint = Path(scratch, "tuned.ckpt")  # for a save, rank 0's path counts
        trainer.save_checkpoint(checkpoint, weights_only=True)
        if trainer.is_global_zero:
            consolidate(checkpoint, args.output, max_shard_size="5GB")
            tokenizer.save_pretrained(args.output)
            print(f"Load the result with AutoModelForCausalLM.from_pretrained({str(args.output)!r})")


if __name__ == "__main__":
    main()
