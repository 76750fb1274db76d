"""A run in legs: each is one epoch by a new Trainer, which may start from the last leg's checkpoint."""

import tempfile
from pathlib import Path

import torch

from lightning_shard import consolidate
from tests.models import loader, make_trainer, zoo_batch

STEPS = 3


def leg(model, tables=None, load=None, save=None, *, number=None, make_batch=zoo_batch, strategy=None, **options):
    number = number or (1 if load is None else 2)
    trainer = make_trainer(tables, strategy, max_epochs=number, **options)
    trainer.fit(model, loader(STEPS, make_batch, first=STEPS * (number - 1)), ckpt_path=load)
    if save is not None:
        trainer.save_checkpoint(save)
    return trainer


def contents(directory):
    with tempfile.TemporaryDirectory() as folder:
        consolidate(directory, Path(folder) / "whole.ckpt")
        return torch.load(Path(folder) / "whole.ckpt", weights_only=True)


def assert_holds(directory, reference, tolerance=1e-5):
    """The checkpoint has the weights and the optimizer state of a module from `train_plainly`."""
    saved, state = contents(directory), reference.trained_with[0].state_dict()["state"]
    assert list(saved["state_dict"]) == list(reference.state_dict())
    torch.testing.assert_close(dict(saved["state_dict"]), dict(reference.state_dict()), atol=tolerance, rtol=0)
    state = {index: own for index, own in state.items() if own}
    torch.testing.assert_close(saved["optimizer_states"][0]["state"], state, atol=tolerance, rtol=0)


def assert_identical(first, second):
    first, second = contents(first), contents(second)
    torch.testing.assert_close(dict(first["state_dict"]), dict(second["state_dict"]), atol=0, rtol=0)
    for ours, theirs in zip(first["optimizer_states"], second["optimizer_states"], strict=True):
        torch.testing.assert_close(ours["state"], theirs["state"], atol=0, rtol=0)
        assert ours["param_groups"] == theirs["param_groups"]


def error_of(function, *args, **kwargs):
    """The text of the ordinary exception that the call raises."""
    try:
        function(*args, **kwargs)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    raise AssertionError("Nothing was raised.")


def run_leg(make_model, *args, **options):
    return leg(make_model(), *args, **options).strategy.plan
