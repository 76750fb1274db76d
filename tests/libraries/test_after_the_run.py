"""Other libraries' code on one rank alone, once the Trainer has returned."""

import torch
import torch.distributed as dist

from tests.libraries.parity import assert_equal, train_sharded, train_with_ddp
from tests.libraries.test_transformers import gpt2
from tests.ranks import rank


def saves_and_generates(folder):
    from tensorboardX import SummaryWriter
    from tensorboardX.x2num import make_np
    from transformers import GPT2LMHeadModel

    expected, model = train_with_ddp(gpt2).model.eval(), train_sharded(gpt2, "row_wise").lightning_module.model.eval()
    if rank() == 0:
        model.save_pretrained(folder)
        assert_equal(GPT2LMHeadModel.from_pretrained(folder).state_dict(), expected.state_dict())
        prompt = torch.tensor([[5, 6]])
        assert torch.equal(model.generate(prompt, max_new_tokens=4), expected.generate(prompt, max_new_tokens=4))
        with SummaryWriter(folder) as writer:
            writer.add_histogram("table", model.lm_head.weight)
        torch.testing.assert_close(make_np(model.lm_head.weight), make_np(expected.lm_head.weight))
    dist.barrier()


def test_save_pretrained_generate_and_a_histogram_see_whole_tables(ranks, tmp_path):
    ranks(2).run(saves_and_generates, tmp_path)
