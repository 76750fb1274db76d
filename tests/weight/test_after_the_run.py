"""Once the Trainer has returned, a table is still whole: on all ranks, or on one alone."""

import copy
import gc
import io
import os
import pickle
import signal
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from functools import partial
from unittest import mock

import lightning as L
import numpy as np
import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from torch import nn

from lightning_shard import KeyedEmbedding, RankError, cross_entropy, top_k
from lightning_shard.comm import standby, standby_status
from lightning_shard.weight import reads
from lightning_shard.weight.remote import requests
from tests.legs import contents
from tests.models import Batches, assert_same, fit, train_plainly
from tests.ranks import Ranks, rank
from tests.whole import ITEMS, LAYOUTS, WIDTH, Recommender, batch_of, calling, named, tie, tied_loss

ROW_WISE = {"*": LAYOUTS["row_wise"]}
close = partial(torch.testing.assert_close, atol=2e-5, rtol=1e-4, check_device=False)


class Tested(Recommender):
    __test__ = False

    def test_step(self, batch):
        self.log("loss", self.loss(batch), batch_size=1)


def trained(layout="row_wise", steps=2, **options):
    """A model after its fit, its Trainer, and the same model from one plain process."""
    model, reference = Tested(**options), Tested(**options)
    trainer = fit(model, {"*": LAYOUTS[layout]}, steps, batch_of)
    keep_gradient = lambda plain, _: setattr(plain, "last_gradient", plain.item.weight.grad.clone())  # noqa: E731
    train_plainly(reference, steps, batch_of, before_step=keep_gradient)
    reference.item.weight.grad = vars(reference).pop("last_gradient")
    model.trained_with = trainer.optimizers
    return model, trainer, reference


def saved_and_loaded(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def without_optimizer(duplicate, model):
    optimizers = vars(model).pop("trained_with")
    twin = duplicate(model)
    model.trained_with = optimizers
    assert type(twin.item) is nn.Embedding and type(twin.item.weight) is nn.Parameter
    assert twin.head.weight is twin.item.weight
    return dict(twin.state_dict())


def under_another_trainer(model):
    trainer = L.Trainer(accelerator="cpu", devices=1, logger=False, enable_progress_bar=False)
    return trainer.test(model, Batches([batch_of(0, 7)]), verbose=False)


QUERIES, IDS = torch.linspace(-1, 1, 3 * WIDTH).view(3, WIDTH), torch.tensor([3, ITEMS - 1, 3])
READS = {
    "torch.save": lambda m: dict(saved_and_loaded(m.state_dict())),
    "the optimizer's state": lambda m: saved_and_loaded(m.trained_with[0].state_dict())["state"],
    "a row": lambda m: m.item.weight[3].tolist(),
    "numpy": lambda m: m.item.weight.detach().numpy().copy(),
    "np.asarray": lambda m: np.asarray(m.item.weight.data).copy(),
    "a norm": lambda m: m.item.weight.norm().item(),
    "the gradient": lambda m: m.item.weight.grad.tolist(),
    "scores": lambda m: (QUERIES @ m.item.weight.T).topk(5).indices,
    "top_k": lambda m: top_k(QUERIES, m.item, 4),
    "cross_entropy": lambda m: cross_entropy(QUERIES, m.item, IDS).item(),
    "a lookup": lambda m: m.item(IDS).tolist(),
    "the model": lambda m: m.loss(batch_of(0, 9)).item(),
    "constructors": lambda m: [torch.tensor(m.item.weight), torch.as_tensor(m.item.weight, dtype=torch.float64)],
    "from_pretrained": lambda m: nn.Embedding.from_pretrained(m.item.weight)(IDS).tolist(),
    "deepcopy": partial(without_optimizer, copy.deepcopy),
    "pickle": partial(without_optimizer, lambda m: pickle.loads(pickle.dumps(m))),
}


def reads_after_the_run(layout):
    model, trainer, reference = trained(layout, build=tie, extra=tied_loss)
    expected = {case: read(reference) for case, read in READS.items()}
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "This line gathers")
        for readers in ([0], [1], [0, 1]):
            for case, read in READS.items() if rank() in readers else ():
                with named((case, readers)):
                    close(read(model), expected[case])
            dist.barrier()
    if rank() == 0:
        close(under_another_trainer(model), under_another_trainer(reference))
    assert repr(model.item.weight)[:40] == repr(reference.item.weight)[:40]
    with trainer.strategy.local_shards():
        assert layout == "data_parallel" or layout == "table_wise" or model.item.weight.numel() < ITEMS * WIDTH


@pytest.mark.parametrize("layout", LAYOUTS)
def test_reads_give_what_one_process_has_on_any_rank_alone_and_on_all(ranks, layout):
    ranks(2).run(reads_after_the_run, layout)


def writes_after_the_run(layout):
    model, trainer, reference = trained(layout)
    fresh = Recommender().state_dict()
    if rank() == 0:  # the other rank is at the write already
        time.sleep(0.3)
        close(dict(saved_and_loaded(model.state_dict())), dict(reference.state_dict()))
    kept = model.item.weight.detach().clone()
    assert not any(model.load_state_dict(fresh))
    close(kept, reference.item.weight.detach())
    reference.load_state_dict(fresh)
    for module in (model, reference):
        module.item.weight.data.mul_(0.5)
        module.user.weight.data[2] = 7
        module.double()
    close(dict(saved_and_loaded(model.state_dict())), dict(reference.state_dict()))
    assert_same(trainer, reference)

    shard = torch.zeros(31 - rank(), WIDTH)
    with pytest.raises(RuntimeError, match=r"size mismatch for item\.weight"):
        model.load_state_dict(fresh | {"item.weight": shard})
    with pytest.raises(ValueError, match="local_shards"):
        model.item.weight.data = shard


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_write_on_every_rank_waits_for_readers_and_takes_no_shard(ranks, layout):
    ranks(2).run(writes_after_the_run, layout)


def keeps_gathered_tables_valid_and_current():
    (model, trainer, reference), (other, *_) = trained(), trained(steps=1)
    close(safetensors.torch.load(safetensors.torch.save(dict(model.named_parameters()))), dict(reference.state_dict()))
    assert model.user.weight.data_ptr() != model.item.weight.data.data_ptr()

    other.item.weight.data = model.item.weight.data  # of the same name, in another model
    close(other.item.weight.tolist(), reference.item.weight.tolist())
    assert type(type(model.item.weight)(QUERIES, requires_grad=False)) is nn.Parameter

    held = model.state_dict()
    with trainer.strategy.local_shards() if rank() else nullcontext():
        dist.barrier()
        if rank() == 0:
            held["item.weight"].tolist()
        dist.barrier()
        if rank() == 1:
            model.item.weight.data.fill_(7)
    dist.barrier()
    assert held["item.weight"].tolist()[-1] == [7] * WIDTH
    assert saved_and_loaded(model.half().state_dict())["item.weight"].dtype == torch.float16


def test_a_gathered_table_keeps_its_address_and_is_never_stale(ranks):
    ranks(2).run(keeps_gathered_tables_valid_and_current)


def shares_memory_or_refuses():
    model, _, reference = trained(build=lambda m: setattr(m, "head", nn.Linear(WIDTH, ITEMS)), extra=tied_loss)
    for target, source in ((model.head, model.item), (model.item, model.head)):
        with pytest.raises(RuntimeError, match=r"cannot share its memory.*head.weight = table.weight"):
            target.weight.data = source.weight.data
    for module in (model, reference):
        module.head.requires_grad_(False).weight.data = module.item.weight.data
        module.item.weight.data.mul_(2)
    close(model.head(QUERIES).tolist(), reference.head(QUERIES).tolist())

    halves = {key: value.half() for key, value in Recommender().state_dict().items()}
    model.load_state_dict(halves, strict=False, assign=True)
    close(model.user(IDS % 19), halves["user.weight"][IDS % 19])


def test_a_tie_through_data_shares_the_table_or_is_refused(ranks):
    ranks(2).run(shares_memory_or_refuses)


def chains_and_is_interrupted():
    model, _, reference = trained()
    values = [module.item.weight.detach() for module in (model, reference)]
    for _ in range(300):
        values = [x * 0.999 + 0.001 for x in values]
    close(*(x.sum() for x in values))

    def interrupting(*args):
        signal.raise_signal(signal.SIGINT)
        return stock(*args)

    stock = requests.Gather.run
    if rank() == 0:
        with mock.patch.object(requests.Gather, "run", interrupting), pytest.raises(KeyboardInterrupt):
            model.item.weight.tolist()
        close(model.item.weight.tolist(), reference.item.weight.tolist())
    dist.barrier()


def test_reads_outlast_a_long_chain_of_functions_and_a_ctrl_c(ranks):
    ranks(2).run(chains_and_is_interrupted)


def reads_on_a_thread():
    def read(module):
        with ThreadPoolExecutor(1) as pool, pytest.raises(RuntimeError, match="only its own thread"):
            pool.submit(module.item.weight.norm).result()

    fit(model := Recommender(), ROW_WISE, 1, batch_of, callbacks=[calling(on_train_end=read)])
    with ThreadPoolExecutor(3) as pool:
        assert len(set(pool.map(lambda _: model.item.weight.norm().item(), range(6)))) == 1


def test_other_threads_may_read_only_between_runs(ranks):
    ranks(2).run(reads_on_a_thread)


def writes_alone():
    model, trainer, reference = trained()

    @contextmanager
    def refused(cause):
        with pytest.raises(RankError, match=rf"test_after_the_run.py:\d+ is a write.*{cause}.*unshard\(\)"):
            yield

    if rank() == 0:
        with refused("waiting in a collective"):
            model.load_state_dict(Recommender().state_dict())
    dist.barrier()
    with refused("at another write"):
        (model.item if rank() else model.user).weight.data.zero_()
    dist.barrier()
    if rank() == 1:
        with refused("did not get there"), mock.patch.object(standby_status, "WRITE_PATIENCE", 0.3):
            model.item.weight.data.zero_()
    else:
        time.sleep(1.5)
    assert_same(trainer, reference)


def test_a_lone_write_is_refused_and_changes_nothing(ranks):
    ranks(2).run(writes_alone)


def looks_up_with_max_norm():
    model, _, reference = trained(steps=1)
    model.item.max_norm = reference.item.max_norm = 0.5
    if rank() == 1:
        close(model.item(IDS), reference.item(IDS))
    dist.barrier()


def test_a_lookup_that_renormalizes_may_be_made_alone(ranks):
    ranks(2).run(looks_up_with_max_norm)


def sends_only_rows():
    model = Recommender(build=lambda m: setattr(m, "item", nn.Embedding(50_000, WIDTH)))
    strategy = fit(model, ROW_WISE, 1, batch_of).strategy
    channel = strategy.runtime.sharded.channel
    if rank() == 0:
        assert model.item.weight[-1].sum() and model.item(IDS).any() and model.item.weight.norm()
        top_k(QUERIES, model.item, 4)
    dist.barrier()
    assert channel.bytes_sent < model.item.weight.nbytes / 20

    with (
        mock.patch.multiple(reads, ALWAYS_FITS=0, _room=lambda *_: 0),
        pytest.raises(MemoryError, match=r"all of table 'user'.*checkpoint"),
    ):
        saved_and_loaded(model.state_dict())


def test_only_what_is_asked_for_travels_and_a_table_that_does_not_fit_is_refused(ranks):
    ranks(2).run(sends_only_rows)


def with_keys(model):
    model.item = KeyedEmbedding(256, WIDTH)


def reads_keys():
    model, _, reference = trained(build=with_keys)
    if rank() == 1:
        close(model.item.items(), reference.item.items())
        close(dict(saved_and_loaded(model.state_dict())), dict(reference.state_dict()))
        close(copy.deepcopy(model.item)(IDS), reference.item(IDS))
    state = copy.deepcopy(model.state_dict())
    model.load_state_dict(Recommender(build=with_keys).state_dict())
    assert not len(model.item.items()[0])
    model.load_state_dict(state)
    model.load_state_dict(model.state_dict())
    close(model.item.items(), reference.item.items())


def test_a_keyed_table_is_read_and_loaded_whole(ranks):
    ranks(2).run(reads_keys)


def drops_the_model():
    def is_kept(number):
        return number in standby.Responder._current._kept

    model, trainer, reference = trained()
    number = trainer.strategy.runtime.sharded.channel.number
    if rank() == 1:
        del model, trainer
        gc.collect()
        assert is_kept(number)
    dist.barrier()
    if rank() == 0:
        close(model.item.weight.tolist(), reference.item.weight.tolist())
        del model, trainer
        gc.collect()
    deadline = time.monotonic() + 10
    while is_kept(number):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    dist.barrier()


def test_shards_are_kept_until_every_rank_has_dropped_the_model(ranks):
    ranks(2).run(drops_the_model)


def uses_a_teacher():
    teacher, _, plain_teacher = trained()

    def distils(source):
        return Recommender(lambda m, batch: (m.item(batch["item"]) - source.item(batch["item"]).detach()).abs().mean())

    assert_same(fit(distils(teacher), ROW_WISE, 3, batch_of), train_plainly(distils(plain_teacher), 3, batch_of))


def test_a_model_from_an_earlier_run_answers_during_the_next(ranks):
    ranks(2).run(uses_a_teacher)


def saves_what_the_model_has(folder):
    class Saving(Recommender):
        def on_save_checkpoint(self, checkpoint):
            checkpoint["copy"] = self.user.weight.clone()
            checkpoint["data"] = {key: value.data for key, value in checkpoint["state_dict"].items()}
            checkpoint["state_dict"] = {key: value.half() for key, value in checkpoint["state_dict"].items()}

    model, reference = Saving(), train_plainly(Recommender(), 2, batch_of)
    trainer = fit(model, ROW_WISE, 2, batch_of)
    model.item = reference.item = nn.Embedding.from_pretrained(torch.arange(12.0).view(2, WIDTH))
    trainer.save_checkpoint(folder / "a.ckpt")
    saved, expected = contents(folder / "a.ckpt"), dict(reference.state_dict())
    close(saved["copy"], expected["user.weight"])
    close(saved["data"], expected)
    close(dict(saved["state_dict"]), {key: value.half() for key, value in expected.items()}, atol=2e-3)
    assert_same(trainer, reference)


def test_a_saves_hook_gets_whole_tensors_and_a_replaced_table_is_saved(ranks, tmp_path):
    ranks(2).run(saves_what_the_model_has, tmp_path)


def outlives(end):
    model, _, reference = trained()
    dist.barrier()
    end()
    if rank() == 0:
        time.sleep(0.3)
        close(model.item.weight.tolist(), reference.item.weight.tolist())


def die():
    if rank() == 1:
        os._exit(1)


def test_a_rank_that_has_died_is_a_quick_error_that_names_the_way_out():
    with Ranks(2) as pool:
        (_, error), _ = pool.outcomes(outlives, die, seconds=40)
    assert "RankError" in error and "strategy.unshard()" in error


def test_reads_outlive_the_default_process_group():
    with Ranks(2) as pool:
        pool.run(outlives, dist.destroy_process_group)
