"""Fabric's launchers, which here also end the run when the launched function does. See Note [A loop has no end]."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from lightning.fabric import connector
from lightning.fabric.strategies import DDPStrategy
from lightning.fabric.strategies.launchers import _MultiProcessingLauncher, _SubprocessScriptLauncher
from lightning.fabric.strategies.launchers.launcher import _Launcher
from typing_extensions import override

from lightning_shard.fabric.run import Run
from lightning_shard.trainer.launcher import start_method_in_notebook


def launcher_for(strategy: DDPStrategy, run: Run) -> _Launcher:
    environment = strategy.cluster_environment
    assert environment is not None
    method = strategy._start_method
    is_external = environment.creates_processes_externally
    if connector._IS_INTERACTIVE:
        method = start_method_in_notebook(strategy)
        is_external = False
    launcher: _InThisProcess
    if method != "popen":
        launcher = _InNewProcesses(strategy, start_method=method)
    elif strategy.num_processes * strategy.num_nodes > 1 or is_external:
        launcher = _InScripts(environment, strategy.num_processes, strategy.num_nodes)
    else:
        launcher = _InThisProcess()
    launcher.run = run
    return launcher


class _InThisProcess(_Launcher):
    run: Run

    @property
    @override
    def is_interactive_compatible(self) -> bool:
        return True

    @override
    def launch(self, function: Callable[..., object], *args: object, **kwargs: object) -> Any:
        try:
            result = function(*args, **kwargs)
        except BaseException as error:
            self.run.end(error)
            raise
        if self.run.runtime.model is not None:  # otherwise this was `fabric.launch()`, and the loop is yet to come
            self.run.end()
        return result


class _InScripts(_SubprocessScriptLauncher, _InThisProcess):
    @override
    def launch(self, function: Callable[..., object], *args: object, **kwargs: object) -> Any:
        return super().launch(partial(_InThisProcess.launch, self, function), *args, **kwargs)


class _InNewProcesses(_MultiProcessingLauncher, _InThisProcess):
    @override
    def launch(self, function: Callable[..., object], *args: object, **kwargs: object) -> Any:
        return super().launch(partial(self._launch_in_rank, function), *args, **kwargs)

    def _launch_in_rank(self, function: Callable[..., object], *args: object, **kwargs: object) -> object:
        if self._start_method == "fork":
            torch.set_num_threads(1)  # OpenMP would wait for ever for the parent's threads, which a fork lacks
        return _InThisProcess.launch(self, function, *args, **kwargs)
