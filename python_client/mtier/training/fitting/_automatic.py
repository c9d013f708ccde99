"""Fits the models of a script that does not call `fit`. `mtierctl fit` starts it."""

from __future__ import annotations

import atexit
import gc
import os
import sys
from collections.abc import Callable

import torch
from torch import distributed, nn
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from mtier import _cuda, _dynamo
from mtier.errors import MTierUnsupportedError
from mtier.training.fitting import _calls
from mtier.training.fitting.fitted import Fitted, fit

# By then the plan rests on a measured step that had all of the optimizer's state.
_STEPS_BEFORE_REPORT = 3


def _devices(module: nn.Module) -> set[torch.device]:
    return {parameter.device for parameter in module.parameters()}


def _modules(accept: Callable[[nn.Module], bool]) -> list[nn.Module]:
    """From the whole process, since a module does not know its parent."""
    modules = (each for each in gc.get_objects() if issubclass(type(each), nn.Module))
    # One that is still being made cannot list its members.
    return [each for each in modules if hasattr(each, "training") and accept(each)]


def _whole_model(part: nn.Module) -> nn.Module:
    """Lightning, for one, calls a model's parts and never the model."""
    devices = _devices(part)
    holders = _modules(lambda each: part in each.modules() and _devices(each) == devices)
    return max([part, *holders], key=lambda each: len(list(each.modules())))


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
        self._is_fitting = False
        self._has_reported = False
        _calls.observers.append(self._on_call)
        _calls.wrap_pytorch()
        register_optimizer_step_pre_hook(self._before_step)
        register_optimizer_step_post_hook(self._after_step)
        atexit.register(self._report)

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
        is_beside_a_gpu = device == _cuda.CPU and self._fitted.keys() - {device}
        if device.type != "meta" and not is_beside_a_gpu and not self._script_fits():
            self._fit(_whole_model(module), device)

    def _before_step(self, optimizer: Optimizer, *_: object) -> None:
        """Says so if the process trains with nothing fitted."""
        if self._runners or self._script_fits():
            return
        learning = {id(each) for group in optimizer.param_groups for each in group["params"]}
        if _modules(lambda each: any(id(own) in learning for own in each.parameters())):
            raise MTierUnsupportedError(
                "mtierctl fit cannot fit this process: it has seen no call of the model that is "
                "being trained. Call it as model(...), and give torch.compile the model instead "
                "of a function that calls it"
            )
        self._runners.add(None)
        print(
            "mtierctl fit: these parameters are in no nn.Module, so nothing is fitted",
            file=sys.stderr,
        )

    def _after_step(self, *_: object) -> None:
        if not _is_first_rank():
            self._has_reported = True
        elif any(fitted.steps >= _STEPS_BEFORE_REPORT for fitted in self._fitted.values()):
            self._report()

    def _report(self) -> None:
        if not self._has_reported and _is_first_rank():
            for fitted in self._fitted.values():
                print(fitted, file=sys.stderr)
        self._has_reported = True


_dynamo.exempt(__name__)
