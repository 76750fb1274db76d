"""The standalone `pytorch_lightning` package, wherever the strategy depends on which Lightning it is in."""

import ast
import copy
import inspect
import pickle
from functools import partial
from pathlib import Path

import lightning.pytorch as L
import pytest
import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader

import lightning_shard
from lightning_shard import RankError
from lightning_shard import pytorch_lightning as standalone
from lightning_shard.cli import main
from tests import models
from tests.models import Zoo, assert_same, loader, train_plainly
from tests.ranks import rank
from tests.trainer.helpers import MIXED

make_trainer = partial(models.make_trainer, classes=(pl.Trainer, standalone.ShardedEmbeddingStrategy))
both_ways = pytest.mark.parametrize(
    ("package", "right", "wrong"),
    [(pl, standalone, lightning_shard), (L, lightning_shard, standalone)],
    ids=["pytorch_lightning", "lightning"],
)


class Twin(pl.LightningModule):
    forward, loss, training_step = Zoo.forward, Zoo.loss, Zoo.training_step

    def __init__(self, seed=0):
        super().__init__()
        for name, child in Zoo(seed=seed).named_children():
            self.add_module(name, child)

    def configure_optimizers(self):
        return models.OPTIMIZERS["adagrad"](self.parameters())

    def validation_step(self, ids, batch_idx):
        self.log("samples", float(len(self.user(ids) + 1)), sync_dist=True, reduce_fx="sum")


def clip(model, _):
    torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)


def trains_and_resumes(folder):
    callbacks = [standalone.Reshard(at={1: {"user": {"sharding": "column_wise"}}}), standalone.Rebalance(100)]
    trainer = copy.deepcopy(make_trainer(MIXED, callbacks=callbacks, gradient_clip_val=0.1))
    trainer.fit(Twin(), loader(2))
    reference = train_plainly(Zoo(), 2, before_step=clip)
    assert_same(trainer, reference)
    assert trainer.strategy.plan.tables["user"].sharding == "column_wise"
    trainer.save_checkpoint(folder / "saved")

    resumed = models.make_trainer(MIXED, max_epochs=2, gradient_clip_val=0.1)  # in the other package
    resumed.fit(Zoo(seed=1), loader(2, first=2), ckpt_path=folder / "saved")
    assert_same(resumed, train_plainly(Zoo(), 4, before_step=clip))


def test_a_copied_trainer_clips_reshards_and_saves_what_the_other_package_resumes(ranks, tmp_path):
    ranks(2).run(trains_and_resumes, tmp_path)


def validates_one_sample():
    batches = DataLoader(range(5), sampler=[3])  # a sampler that Lightning wraps
    return make_trainer(MIXED).validate(Twin(), batches, verbose=False)


def test_a_rank_without_samples_repeats_none_and_gets_the_logged_values(ranks):
    assert ranks(2).run(validates_one_sample) == [[{"samples": 1.0}]] * 2


def fails_twice():
    def fail(*_):
        if rank() == 1:
            raise ValueError("no luck")

    trainer = make_trainer(MIXED, callbacks=[pl.callbacks.LambdaCallback(on_train_start=fail, on_exception=fail)])
    with pytest.raises((RankError, ValueError)[rank()], match="no luck"):
        trainer.fit(Twin(), loader(1))
    assert not trainer.strategy.runtime.phases.is_running


def test_a_failure_reaches_all_ranks_even_if_an_exception_hook_fails_too(ranks):
    ranks(2).run(fails_twice)


@both_ways
def test_the_registered_name_gives_the_packages_own_strategy_which_can_be_spawned(package, right, wrong):
    trainer = package.Trainer(strategy="sharded_embedding", accelerator="cpu", barebones=True)
    assert type(copy.deepcopy(trainer).strategy) is right.ShardedEmbeddingStrategy
    strategy = right.ShardedEmbeddingStrategy(start_method="spawn")
    package.Trainer(strategy=strategy, accelerator="cpu", devices=2, barebones=True)
    launcher = pickle.loads(pickle.dumps(strategy.launcher))
    assert isinstance(launcher, package.strategies.launchers._MultiProcessingLauncher)
    assert launcher._strategy.launcher is launcher


@both_ways
def test_the_other_packages_strategy_names_the_right_import(package, right, wrong):
    with pytest.raises(ValueError, match=f"needs `from {right.__name__} import ShardedEmbeddingStrategy`"):
        package.Trainer(strategy=wrong.ShardedEmbeddingStrategy())


@both_ways
def test_the_other_packages_callback_names_the_right_import(package, right, wrong):
    class Mine(wrong.Rebalance):
        pass

    try:
        trainer = package.Trainer(callbacks=[Mine()], accelerator="cpu", max_epochs=1, barebones=True)
    except ValueError as error:
        assert str(error) == "Expected a parent"
        pytest.skip("this Lightning refuses the callback before it calls any of its methods")
    with pytest.raises(ValueError, match=f"needs `from {right.__name__} import Rebalance`"):
        trainer.fit(Twin() if package is pl else Zoo(), loader(1), loader(1) if package is pl else None)


def test_every_public_lightning_class_has_a_twin_with_the_same_arguments_and_help():
    for name in lightning_shard.__all__:
        kind = getattr(lightning_shard, name)
        if inspect.isclass(kind) and issubclass(kind, L.Callback | L.strategies.Strategy):
            twin = getattr(standalone, name)
            assert (inspect.signature(twin), twin.__doc__) == (inspect.signature(kind), kind.__doc__) and kind.__doc__
            assert not issubclass(twin, L.Callback | L.strategies.Strategy)


def test_shared_code_imports_classes_of_one_package_only_to_annotate():
    def outside_annotations(node):
        yield node
        for field, value in ast.iter_fields(node):
            for child in value if isinstance(value, list) else [value]:
                if isinstance(child, ast.AST) and field not in ("annotation", "returns"):
                    yield from outside_annotations(child)

    for file in Path(lightning_shard.__path__[0], "trainer").glob("*.py"):
        tree = ast.parse(file.read_text())
        imports = [x for x in tree.body if isinstance(x, ast.ImportFrom) and x.module.split(".")[0] == "lightning"]
        classes = {alias.name for x in imports for alias in x.names if alias.name.lstrip("_")[0].isupper()}
        used = {node.id for node in outside_annotations(tree) if isinstance(node, ast.Name)}
        assert classes & used <= {"TrainerFn"}, f"{file.name}: see Note [Two Lightning packages]"


def test_the_command_plans_for_its_modules(capsys):
    main(["plan", "--model", f"{__name__}.Twin", "--ranks", "2"])
    assert "bags.history" in capsys.readouterr().out
