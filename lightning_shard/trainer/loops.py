"""Lightning's loops, made to bear ranks with different numbers of batches, different clocks and different signals."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import TYPE_CHECKING, Any

from lightning.pytorch import Trainer
from typing_extensions import override

from lightning_shard.runtime.runtime import Runtime
from lightning_shard.trainer import logged_values, patches, raw_collectives
from lightning_shard.trainer.reductions import END_OF_LOADER

if TYPE_CHECKING:
    from lightning.pytorch.loops import _EvaluationLoop as EvaluationLoop
    from lightning.pytorch.loops import _PredictionLoop as PredictionLoop
else:
    EvaluationLoop = PredictionLoop = object  # `_with_mixin` adds a Lightning package's loop

Duties = Mapping[str, Callable[[], object]]  # what a rank that has finished its loader does when others reach a point


@contextmanager
def allowing_uneven_data(trainer: Trainer, runtime: Runtime, duties: Duties) -> Iterator[None]:
    """For more than one rank."""
    epoch_loop = trainer.fit_loop.epoch_loop
    peers = _Peers(runtime, duties)

    def validate_together(is_due: Callable[..., bool], *args: object) -> bool:
        return any(runtime.channel.all_gather_int("the decision to validate", is_due(*args)))

    with ExitStack() as stack:
        for loop in (epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop):
            stack.enter_context(_mixing_in(loop, _UnevenEvaluation, peers))
        stack.enter_context(_mixing_in(trainer.predict_loop, _UnevenPrediction, peers))
        module = trainer.lightning_module
        stack.enter_context(patches.setting(module, "allow_zero_length_dataloader_with_multiple_devices", True))
        # A broadcast before every batch. Without it, a SIGTERM reaches the other ranks as any exception does.
        stack.enter_context(patches.disabling(epoch_loop, "_broadcast_sigterm_tensor"))
        if getattr(trainer, "_val_check_time_interval", None) is not None:  # each rank reads its own clock
            stack.enter_context(patches.around(epoch_loop, "_should_check_val_fx", validate_together))
        yield


class _Peers:
    """The other ranks, as an evaluation loop needs them."""

    def __init__(self, runtime: Runtime, duties: Duties) -> None:
        self.runtime = runtime
        self._duties = duties

    def are_all_empty(self, is_empty: bool) -> bool:
        """A rank without batches still has rows to serve and metrics to join."""
        return all(self.runtime.channel.all_gather_int("the counts of evaluation batches", is_empty))

    def serve_until_all_finish(self) -> None:
        self.runtime.channel.exchange_headers(END_OF_LOADER, join_meanwhile=self._duties)


class _UnevenPrediction(PredictionLoop):
    peers: _Peers

    @property
    @override
    def skip(self) -> bool:
        return self.peers.are_all_empty(super().skip)

    @override
    def run(self) -> Any:
        with raw_collectives.announced(self.peers.runtime):
            return super().run()

    @override
    def _predict_step(
        self, batch: object, batch_idx: int, dataloader_idx: int, dataloader_iter: Iterator | None
    ) -> None:
        with self.peers.runtime.evaluating():
            super()._predict_step(batch, batch_idx, dataloader_idx, dataloader_iter)

    @override
    def on_run_end(self) -> Any:
        self.peers.serve_until_all_finish()
        return super().on_run_end()


class _UnevenEvaluation(EvaluationLoop):
    """Lightning reduces a loader's metrics when it sees the next loader's first batch, which a rank may never see.

    Here every rank closes every loader, in order, after serving the others until they have finished it too.
    """

    peers: _Peers

    @property
    @override
    def skip(self) -> bool:
        return self.peers.are_all_empty(super().skip)

    @override
    def run(self) -> Any:
        with raw_collectives.announced(self.peers.runtime):
            return super().run()

    @override
    def on_run_start(self) -> None:
        self._closed_loaders = 0
        self._loaders_with_batches: set[int] = set()
        super().on_run_start()

    @override
    def _store_dataloader_outputs(self) -> None:
        """`_close_loader` does it instead."""

    @override
    def _evaluation_step(
        self, batch: object, batch_idx: int, dataloader_idx: int, dataloader_iter: Iterator | None
    ) -> None:
        self._close_loaders_before(dataloader_idx)
        self._loaders_with_batches.add(dataloader_idx)
        with self.peers.runtime.evaluating():
            super()._evaluation_step(batch, batch_idx, dataloader_idx, dataloader_iter)

    @override
    def on_run_end(self) -> Any:
        self._close_loaders_before(self._loaders_in_sequence())
        return super().on_run_end()

    def _loaders_in_sequence(self) -> int:
        """A CombinedLoader of another mode reads its loaders side by side, as one."""
        return self.num_dataloaders if self._is_sequential else 1

    def _close_loaders_before(self, stop: int) -> None:
        while self._closed_loaders < stop:
            self._close_loader(self._closed_loaders)
            self._closed_loaders += 1

    def _close_loader(self, index: int) -> None:
        self.peers.serve_until_all_finish()
        self._results.dataloader_idx = index if self._loaders_in_sequence() > 1 else None
        had_batches = index in self._loaders_with_batches
        own = (had_batches, logged_values.summarize(self._results, self.trainer.lightning_module))
        by_rank = self.peers.runtime.channel.all_gather_unannounced(END_OF_LOADER, own)
        logged_values.align(self._results, self.trainer, [summary for _, summary in by_rank])
        if index == 0 or any(had_batches for had_batches, _ in by_rank):
            super()._store_dataloader_outputs()


@contextmanager
def _mixing_in(loop: object, mixin: type, peers: _Peers) -> Iterator[None]:
    """The loop stays the same object, which holds its loaders and its restored progress."""
    stock: type = type(loop)
    loop.__class__ = _with_mixin(stock, mixin)
    vars(loop)["peers"] = peers
    try:
        yield
    finally:
        del vars(loop)["peers"]
        loop.__class__ = stock


@cache
def _with_mixin(loop: type, mixin: type) -> type:
    return type(loop.__name__, (mixin, loop), {})
