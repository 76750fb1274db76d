"""Under FSDP2, ranks that do different things get the right answer or an error, and never wait for each other."""

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import StochasticWeightAveraging
from lightning.pytorch.utilities import grad_norm
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor

from lightning_shard import ShardedEmbeddingStrategy
from tests.fsdp.models import ROW_WISE, Block, ByHand, Language, fit_sharded, text
from tests.legs import error_of
from tests.models import Batches, assert_same, loader, make_trainer, train_plainly
from tests.ranks import SIMULATED, Ranks, device_of, hardware, rank, world


def evaluates_unevenly(make, counts):
    model = make()
    trainer = make_trainer(ROW_WISE, {"shard_dense": make is Language})
    batches = [[text(other, 50 + step) for step in range(counts[other])] for other in range(world())]
    trainer.validate(model, Batches(batches[rank()]), verbose=False)  # which may run in inference mode
    trainer.fit(model, loader(3 + rank(), text), Batches(batches[rank()]))
    reference = train_plainly(Language(), 3, text)
    assert_same(trainer, reference)

    everything = [batch for own in batches for batch in own]
    expected = sum(reference.loss(batch).item() * len(batch) for batch in everything) / sum(map(len, everything))
    assert trainer.callback_metrics["loss"].item() == pytest.approx(expected, abs=1e-5)
    predictions = trainer.predict(model, Batches(batches[rank()])) or []
    torch.testing.assert_close(predictions, [reference.hidden(batch) for batch in batches[rank()]])


@pytest.mark.parametrize(("make", "counts"), [(Language, (3, 1)), (Language, (0, 2)), (ByHand, (1, 3))])
def test_ranks_may_have_unequal_numbers_of_batches(ranks, make, counts):
    ranks(2).run(evaluates_unevenly, make, counts)


def test_they_may_on_the_accelerators_path_too(ranks):
    ranks(2, SIMULATED).run(evaluates_unevenly, Language, (3, 1))


class CallsAlone(L.Callback):
    def __init__(self):
        self.seen = []

    def call(self, trainer, model, *_):
        if rank() == 1:
            with torch.no_grad():
                self.seen.append(model.loss(text(0, 9).to(model.device)).item())

    on_train_batch_start = on_before_optimizer_step = on_train_batch_end = call


def calls_alone(root):
    callback = CallsAlone()
    model = ByHand(root=True) if root else Language()
    trainer = fit_sharded(model, 2, shard_dense=not root, callbacks=[callback])
    references = [train_plainly(Language(), steps, text) for steps in range(3)]
    losses = [reference.loss(text(0, 9)).item() for reference in references]
    if rank() == 1:
        assert callback.seen == pytest.approx([losses[step] for step in (0, 0, 1, 1, 1, 2)], abs=1e-5)
    else:  # after the run, while the other rank is at a barrier
        with torch.no_grad():
            assert model.loss(text(0, 9).to(device_of(0))).item() == pytest.approx(losses[2], abs=1e-5)
    torch.distributed.barrier()
    assert_same(trainer, references[2])


@pytest.mark.parametrize("root", [False, True])
def test_one_rank_may_call_the_model_alone_during_and_after_a_fit(ranks, root):
    ranks(2).run(calls_alone, root)


class Norms(Language):
    def on_before_optimizer_step(self, optimizer):
        self.norms = float(self.layers[0].up.weight.norm()), self.mix[0].weight.grad.abs().mean().item()


def reads_norms():
    model = Norms()
    fit_sharded(model, 1)
    reference = train_plainly(Norms(), 1, text, before_step=lambda model, _: model.on_before_optimizer_step(None))
    assert model.norms == pytest.approx(reference.norms)
    return error_of(float, model.layers[0].up.weight.norm())


def test_a_number_from_a_blocks_parameters_is_the_whole_ones_or_an_error(ranks):
    for error in ranks(2).run(reads_norms):
        assert "only a part of this number" in error


class Fails(Language):
    """On rank 1, in the second step."""

    def __init__(self, where):
        super().__init__("sgd")
        self.where = where
        self.layers[1].up.register_forward_hook(self.after_layer)

    def fail(self, where):
        if where == self.where and rank() == 1 and self.global_step == 1:
            raise KeyError("on purpose")

    def after_layer(self, module, args, output):
        self.fail("forward")
        if output.requires_grad:
            output.register_hook(lambda _: self.fail("backward"))

    def on_before_optimizer_step(self, optimizer):
        self.fail("step")


def fails_and_goes_on(where):
    model = Fails(where)
    error = error_of(fit_sharded, model)
    assert "on purpose" in error
    model.where = None
    model.zero_grad()
    reference = train_plainly(Language("sgd"), 1, text)
    assert_same(fit_sharded(model), train_plainly(reference, 3, text))


@pytest.mark.parametrize("where", ["forward", "backward", "step"])
def test_one_ranks_failure_is_raised_on_all_and_the_model_can_be_trained_again(ranks, where):
    ranks(2).run(fails_and_goes_on, where, seconds=40)


class Skips(Language):
    def hidden(self, ids):
        return self.norm(self.layers[rank()](self.words(ids), ids))


class SkipsOnOne(Language):
    def hidden(self, ids):
        hidden = self.norm(self.words(ids))
        return self.mix(hidden) if rank() else hidden


class ReadsOutside(Language):
    def loss(self, batch):
        return super().loss(batch) + (self.norm.weight @ self.mix[0].weight).sum()


class Penalises(Language):
    def loss(self, batch):
        return super().loss(batch) + self.mix[0].weight.square().sum()


class ListsNorms(Language):
    def on_before_optimizer_step(self, optimizer):
        grad_norm(self, 2)


class KeepsReference(Language):
    def __init__(self):
        super().__init__()
        self.penalised = [self.mix[0].weight]

    def loss(self, batch):
        return super().loss(batch) + self.penalised[0].square().sum()


class Hooks(Language):
    def on_train_start(self):
        self.mix[0].weight.register_hook(torch.zeros_like)


class OwnBackward(Language):
    def training_step(self, batch, batch_idx):
        self.mix(torch.ones(1, 6)).sum().backward()
        return self.loss(batch)


class Split(Language):
    def configure_model(self):
        self.norm.weight = nn.Parameter(distribute_tensor(torch.ones(6), self.device_mesh, [Shard(0)]))


class Hybrid(Language):
    def configure_model(self):
        fully_shard(self.mix, mesh=init_device_mesh(hardware().device, (2, 1), mesh_dim_names=("copies", "shards")))


def sharded_outside():
    model = Language()
    fully_shard(model.layers[1], mesh=init_device_mesh(hardware().device, (2,)))
    return model


def refusal(make, **options):
    with pytest.raises(Exception) as caught:
        fit_sharded(make(), **options)
    return "\n".join([str(caught.value), *getattr(caught.value, "__notes__", ())])


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (Skips, {}, "the loss must depend on the same blocks on every rank"),
        (ReadsOutside, {}, "whole only while its block is being called"),
        (Penalises, {}, "whole only while its block is being called"),
        (ListsNorms, {}, "whole only while its block is being called"),
        (KeepsReference, {}, "a reference to 'mix.0.weight' from before `shard_dense`"),
        (Hooks, {}, "'mix.0.weight' has a hook from `register_hook`"),
        (OwnBackward, {}, "A backward pass that the strategy did not start reached block 'mix.0'"),
        (Split, {}, "'norm.weight' is a DTensor"),
        (Hybrid, {}, "no tensor parallelism, hybrid sharding"),
        (sharded_outside, {}, "ignored_params=set(lightning_shard.table_parameters(model))"),
        (
            Language,
            {"shard_dense": ["layer.*"]},
            "'layer.*', which matches no module. The model has 'layers.0' (Block)",
        ),
        (Language, {"callbacks": [StochasticWeightAveraging(0.1)]}, "weight averaging"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_what_cannot_be_done_right_is_refused_with_the_fix(ranks, make, options, message):
    for error in ranks(2).run(refusal, make, seconds=40, **options):
        assert message in error


def test_a_rank_that_uses_no_block_does_not_wait_in_ddp_for_the_others():
    with Ranks(2) as fresh:  # whose connections it closes
        for error in fresh.run(refusal, SkipsOnOne, seconds=60):
            assert "the loss must depend on the same blocks on every rank" in error


@pytest.mark.parametrize("value", [1, None, [3], [Block(False)], [int]])
def test_shard_dense_takes_only_flags_classes_and_names(value):
    with pytest.raises(TypeError, match="shard_dense takes True, False, or a list"):
        ShardedEmbeddingStrategy(shard_dense=value)


@pytest.mark.gpu
def test_ranks_may_part_on_gpus(gpus):
    gpus.run(evaluates_unevenly, Language, (3, 1))
    if gpus.size > 1:
        gpus.run(calls_alone, False)
        gpus.run(fails_and_goes_on, "backward")
