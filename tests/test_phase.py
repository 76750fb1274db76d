"""The runtime says what it is doing, and refuses what cannot follow."""

import pytest
from lightning.pytorch.callbacks import LambdaCallback

from lightning_shard.phase import Phase, Phases
from tests.models import Zoo, fit


def phases_in_hooks():
    def note(hook):
        def look(trainer, *_):
            phases = trainer.strategy.runtime.phases
            seen.append((hook, phases.state.name, [phase.name for phase in Phase if phase in phases]))

        return look

    seen, hooks = [], ["fit_start", "before_backward", "before_optimizer_step", "train_batch_end", "fit_end"]
    fit(Zoo(), steps=1, callbacks=[LambdaCallback(**{f"on_{hook}": note(hook) for hook in hooks})])
    return seen


def test_a_fit_passes_through_the_phases_in_order(ranks):
    assert ranks(2).run(phases_in_hooks)[0] == [
        ("fit_start", "BETWEEN_STEPS", []),
        ("before_backward", "IN_BATCH", ["BACKWARD", "STEPPING"]),
        ("before_optimizer_step", "IN_BATCH", ["STEPPING"]),
        ("train_batch_end", "BETWEEN_STEPS", []),
        ("fit_end", "ENDING", []),
    ]


def test_a_state_is_left_only_along_its_transitions():
    phases = Phases()
    with pytest.raises(RuntimeError, match="cannot enter IN_BATCH while no Trainer is running"):
        phases.move_to(Phase.IN_BATCH)
    for state in (Phase.CONNECTED, Phase.BETWEEN_STEPS, Phase.IN_BATCH, Phase.UPDATED, Phase.FAILED, Phase.IDLE):
        phases.move_to(state)
    assert phases.torn_in is Phase.UPDATED


def test_activities_nest_unwind_on_an_error_and_refuse_a_move_inside_a_step():
    phases = Phases()
    with (
        pytest.raises(RuntimeError, match="cannot enter PLACING while a forward pass is running"),
        phases.entering(Phase.STEPPING),
        phases.entering(Phase.FORWARD),
        phases.entering(Phase.ROUND),
        phases.entering(Phase.PLACING),
    ):
        pass
    assert not phases.activities
