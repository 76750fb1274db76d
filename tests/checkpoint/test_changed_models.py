"""Resuming a model that has changed names the parameter, and says what to do instead."""

import torch
from torch import nn

from lightning_shard import consolidate
from lightning_shard.checkpoint.files import NAMES
from tests.legs import error_of, leg
from tests.models import Zoo, everywhere

ROWS = everywhere("row_wise")


def without(*names, optimizer="adagrad"):
    """Its optimizer lacks those parameters."""
    model = Zoo(optimizer)
    chosen = [parameter for name, parameter in model.named_parameters() if name not in names]
    model.configure_optimizers = lambda: model.make_optimizer(chosen)
    return model


def changed(name, module, grows=None, is_strict=True, optimizer="adagrad"):
    """`grows` is a weight that a hook replaces, while it forgets the optimizer's state."""
    model = without("head.2.bias", optimizer=optimizer)
    model.set_submodule(name, module)
    chosen = [parameter for name, parameter in model.named_parameters() if name != "head.2.bias"]
    model.configure_optimizers, model.strict_loading = lambda: model.make_optimizer(chosen), is_strict
    if grows:
        model.on_load_checkpoint = lambda saved: saved["state_dict"].update({grows: torch.zeros(module.weight.shape)})
    return model


def resumes_changed_models(folder):
    path, file, nameless, by_rows = folder / "a", folder / "a.ckpt", folder / "b.ckpt", folder / "by_rows"
    trainer = leg(without("head.2.bias"), ROWS, save=path)
    leg(without("head.2.bias", optimizer="row_wise"), ROWS, save=by_rows)
    if trainer.is_global_zero:
        consolidate(path, file)
        torch.save({key: value for key, value in torch.load(file).items() if key != NAMES}, nameless)
    trainer.strategy.barrier()
    cases = [
        (path, changed("head.0", nn.Linear(92, 5)), "size mismatch for head.0.weight"),
        (path, changed("extra", nn.Linear(1, 1)), '"extra.weight"'),
        (path, changed("extra", nn.Embedding(5, 2), is_strict=False), "Only this one has 'extra.weight'."),
        (path, without("head.2.bias", "item.weight"), "Only the saved one has 'item.weight'."),
        (path, without("head.2.weight"), "Only this one has 'head.2.bias'. Only the saved one has 'head.2.weight'."),
        (
            path,
            changed("head.0", nn.Linear(92, 5), "head.0.weight"),
            "(5, 91) in the place of parameter 'head.0.weight'",
        ),
        (path, changed("user", nn.Embedding(38, 10), "user.weight"), "(37, 10) in the place of table 'user'"),
        (by_rows, changed("user", nn.Embedding(38, 10), "user.weight", optimizer="row_wise"), "(37,) in the place of"),
        (file, without("head.2.weight"), "Only this one has 'head.2.bias'. Only the saved one has 'head.2.weight'."),
        (nameless, without("head.2.weight"), "(1, 5) in the place of parameter 'head.2.bias'"),
        (nameless, without(), "This one has 'user.weight'"),
    ]
    for source, model, words in cases:
        error = error_of(leg, model, ROWS, source)
        assert words in error and "WarmStart(path)" in error and "order" not in error, error


def test_a_changed_shape_or_parameter_list_is_named_and_points_to_warm_starts(ranks, tmp_path):
    ranks(2).run(resumes_changed_models, tmp_path)
