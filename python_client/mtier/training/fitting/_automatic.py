"""Fits the models of a script that does not call `fit`. `mtierctl fit` starts it."""

from __future__ import annotations

import atexit
import functools
import os
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import distributed, nn
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from mtier import _cuda, _dynamo
from mtier._weak import WeakSet
from mtier.errors import MTierUnsupportedError
from mtier.training._optimizer_offloader import parameters_of
from mtier.training._util import instances_of
from mtier.training.fitting import _calls, _optimizer_calls
from mtier.training.fitting.fitted import Fitted, fit

# By then the plan rests on a measured step that had all of the optimizer's state.
_STEPS_BEFORE_REPORT = 3


def _devices(module: nn.Module) -> set[torch.device]:
    return {parameter.device for parameter in module.parameters()}


def _modules(accept: Callable[[nn.Module], bool]) -> list[nn.Module]:
    """From the whole process, since a module does not know its parent."""
    # One that is still being made cannot list its members.
    return [each for each in instances_of(nn.Module) if hasattr(each, "training") and accept(each)]


def _whole_model(part: nn.Module) -> nn.Module:
    """Lightning, for one, calls a model's parts and never the model."""
    devices = _devices(part)
    holders = _modules(lambda each: part in each.modules() and _devices(each) == devices)
    return max([part, *holders], key=lambda each: len(list(each.modules())))


def _modules_trained_by(optimizer: Optimizer) -> list[nn.Module]:
    learning = set(map(id, parameters_of(optimizer)))
    return _modules(lambda each: not learning.isdisjoint(map(id, each.parameters(recurse=False))))


def _is_first_rank() -> bool:
    if distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank() == 0
    return os.environ.get("RANK", "0") == "0"


class AutomaticFit:
    """Fits each model at its first call. The models on one device share one budget."""

    def __init__(self, memory: str | None) -> None:
        self._memory = int(memory) if memory and memory.isdigit() else memory
        self._fitted: dict[torch.device, Fitted] = {}
        self._runners: set[_calls.Runner | None] = set()
        self._optimizers: WeakSet[Optimizer] = WeakSet()
        self._has_checked = False
        self._is_fitting = False
        self._has_reported = False
        _calls.observers.append(self._on_call)
        _calls.wrap_pytorch()
        self._watch_optimizers()
        atexit.register(self._at_exit)

    def stream(self, model: nn.Module, device: torch.device) -> bool:
        """Takes the place of a move to a GPU that has no room. False if the move is to be made."""
        if self._is_fitting or self._script_fits():
            return False
        self._fit(model, device)
        return True

    def leave_cpu(self) -> None:
        """A job that uses a GPU means its budget for that."""
        if fitted := self._fitted.pop(_cuda.CPU, None):
            fitted.remove()

    def _watch_optimizers(self) -> None:
        """In this order, a model is fitted before `_optimizer_calls` looks for it."""
        register_optimizer_step_pre_hook(self._before_state)
        register_optimizer_step_post_hook(self._after_step)
        _optimizer_calls.wrap_pytorch()
        kind: Any = Optimizer
        original = kind.load_state_dict

        @functools.wraps(original)
        def load(optimizer: Optimizer, state_dict: dict[str, Any]) -> Any:
            if state_dict.get("state"):
                self._before_state(optimizer)
            return original(optimizer, state_dict)

        kind.load_state_dict = load

    def _before_state(self, optimizer: Optimizer, *_: object) -> None:
        """A job that resumes makes the optimizer's state, which may not fit, before any call."""
        if optimizer in self._optimizers:
            return
        self._optimizers.add(optimizer)
        if any(each.is_cuda for each in parameters_of(optimizer)):
            for module in _modules_trained_by(optimizer):
                if _calls.runner_of(module) is None:
                    self._on_call(module)

    def _script_fits(self) -> bool:
        """Whether it calls `fit` itself, and so chooses its models and their budget."""
        return any(runner not in self._runners for _, runner in list(_calls._runners.values()))

    def _fit(self, model: nn.Module, device: torch.device) -> None:
        if device != _cuda.CPU:
            self.leave_cpu()
        self._is_fitting = True
        try:
            if device in self._fitted:
                self._fitted[device].add(model)
            else:
                self._fitted[device] = fit(model, self._memory, device=device)
            self._runners.add(_calls.runner_of(model))
        finally:
            self._is_fitting = False

    def _on_call(self, module: nn.Module) -> None:
        devices = _devices(module)
        # A model on several devices is fitted as its parts are called.
        if len(devices) != 1 or self._is_fitting or torch.utils.data.get_worker_info():
            return
        [device] = devices
        is_wanted = self._fits_on_cpu(module) if device == _cuda.CPU else device.type == "cuda"
        if is_wanted and not self._script_fits():
            self._fit(_whole_model(module), device)

    def _fits_on_cpu(self, module: nn.Module) -> bool:
        """Not one that only prepares data for a GPU."""
        if self._fitted:
            return _cuda.CPU in self._fitted
        return torch.is_grad_enabled() and any(each.requires_grad for each in module.parameters())

    def _check_calls(self, optimizer: Optimizer) -> None:
        """Says so if the process trains, and no call of a model has been seen."""
        self._has_checked = True
        if self._script_fits() or any(each._job._step for each in self._fitted.values()):
            return
        if _modules_trained_by(optimizer):
            raise MTierUnsupportedError(
                "mtierctl fit cannot fit this process: it has seen no call of the model that is "
                "being trained. Call it as model(...), from a function that is not compiled"
            )
        print(
            "mtierctl fit: these parameters are in no nn.Module, so nothing is fitted",
            file=sys.stderr,
        )

    def _after_step(self, optimizer: Optimizer, *_: object) -> None:
        # To resume, torch.distributed.checkpoint first steps at a rate of 0.
        if not self._has_checked and any(each.get("lr", 1) for each in optimizer.param_groups):
            self._check_calls(optimizer)
        if not _is_first_rank():
            self._has_reported = True
        elif any(fitted.steps >= _STEPS_BEFORE_REPORT for fitted in self._fitted.values()):
            self._report()

    def _at_exit(self) -> None:
        if not hasattr(sys, "last_value"):  # an error must stay the last thing printed
            self._report()

    def _report(self) -> None:
        if not self._has_reported and _is_first_rank():
            for fitted in self._fitted.values():
                print(fitted, file=sys.stderr)
        self._has_reported = True


_dynamo.exempt(__name__)
