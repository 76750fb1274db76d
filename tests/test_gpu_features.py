"""One short case of each feature on an accelerator, for `python -m tests.gpu`. Their own folders test them in depth."""

import pytest
import torch

from lightning_shard import TableStats, WarmStart, consolidate, cross_entropy, load_quantized, top_k
from tests.half import assert_rounded_alike, half, rounding
from tests.keyed.models import Keyed, crowded, keyed_batch
from tests.legs import STEPS, assert_holds, leg
from tests.models import Zoo, assert_same, everywhere, fit, train_plainly, zoo_batch
from tests.ranks import device_of, rank
from tests.whole import Recommender, batch_of, check, tie, tied_loss

ROW_WISE = everywhere("row_wise")


def keyed_tables(_):
    with crowded():
        trainer = fit(Keyed(min_count=2), ROW_WISE, make_batch=keyed_batch)
        assert_same(trainer, train_plainly(Keyed(min_count=2), make_batch=keyed_batch))


def half_size_tables(_):
    trainer = fit(Zoo(), half(), 2)
    assert_rounded_alike(trainer.strategy.full_state_dict(), train_plainly(rounding(Zoo()), 2).state_dict())


def computing_with_weight(_):
    def renormalise(model):
        model.item.weight.data.renorm_(2, 0, 1.0)
        model.seen.append(model.user.weight.norm().item())

    check("row_wise", after_batch=renormalise, extra=lambda model, _: model.item.weight.square().mean(), gathers=False)
    check("column_wise", extra=lambda model, _: (model.item.weight.T @ model.item.weight).mean() / 99)


def scoring(_):
    def by_functions(model, batch):
        queries = model.query(batch)
        return cross_entropy(queries, model.item, batch["item"]) + top_k(queries, model.item, 3)[0].mean()

    check("row_wise", extra=tied_loss, build=tie, gathers=False)
    check("row_wise", extra=by_functions, gathers=False)


def another_optimizer(_):
    check("row_wise", optimizer=torch.optim.Adafactor, gathers=False)


def after_the_run(_):
    model = Recommender()
    fit(model, ROW_WISE, 2, batch_of)
    expected = train_plainly(Recommender(), 2, batch_of).item.weight
    if rank() == 0:
        torch.testing.assert_close(model.item(torch.arange(9)), expected[:9], check_device=False)
        torch.testing.assert_close(torch.tensor(model.item.weight), expected, check_device=False)


def kinds_of_checkpoint(folder):
    strategies = [{"async_checkpoints": True, "incremental_checkpoints": True}, {"state_dict_type": "full"}]
    for number, strategy in enumerate(strategies):
        first, second = (folder / f"{number}-{name}.ckpt" for name in ("first", "second"))
        leg(Zoo(), ROW_WISE, save=first, strategy=strategy).strategy.wait_for_checkpoints()
        leg(Zoo(seed=1), None, first, second, strategy=strategy).strategy.wait_for_checkpoints()
        assert_holds(second, train_plainly(Zoo(), 2 * STEPS))


def warm_start_and_statistics(folder):
    leg(Zoo("sgd"), ROW_WISE, save=folder / "old.ckpt")
    trainer = fit(Zoo("sgd", seed=1), None, 2, callbacks=[WarmStart(folder / "old.ckpt"), TableStats(2)])
    reference = train_plainly(train_plainly(Zoo("sgd"), STEPS), 2)
    assert_same(trainer, reference)
    (norm,) = (value for name, value in trainer.callback_metrics.items() if "item" in name and "weight_norm" in name)
    assert float(norm) == pytest.approx(reference.item.weight.norm().item(), rel=1e-4)


def quantized_tables(folder):
    leg(Zoo(), ROW_WISE, save=folder / "run.ckpt")
    file = folder / f"{rank()}.safetensors"
    consolidate(folder / "run.ckpt", file, quantize="int8")
    batch, device = zoo_batch(0, 0), device_of(rank())
    on_device = load_quantized(Zoo(), file).to(device)({name: value.to(device) for name, value in batch.items()})
    torch.testing.assert_close(on_device.cpu(), load_quantized(Zoo(), file)(batch), atol=1e-4, rtol=0)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "feature",
    [
        *(keyed_tables, half_size_tables, computing_with_weight, scoring, another_optimizer, after_the_run),
        *(kinds_of_checkpoint, warm_start_and_statistics, quantized_tables),
    ],
)
def test_a_feature_works_on_an_accelerator(gpus, feature, tmp_path):
    gpus.run(feature, tmp_path)
