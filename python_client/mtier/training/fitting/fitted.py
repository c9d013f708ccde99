"""Fitting a job into a budget of memory."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import nn

from mtier import _cuda
from mtier.bank_info import BankRef
from mtier.training.activations import offload_activations
from mtier.training.fitting import _calls
from mtier.training.fitting._private_daemon import ensure_daemon


class Fitted:
    """What `fit` returns. The job stays fitted without it."""

    def __init__(self, bank: BankRef) -> None:
        self._bank = bank
        #: The steps that have ended.
        self.steps = 0

    def add(self, model: nn.Module) -> None:
        """Brings another model, or one that wraps a fitted one, under the same budget."""
        _calls.watch(model.modules(), self)

    def run(self, call: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.steps += 1
        with offload_activations(self._bank):
            return call(*args, **kwargs)

    def remove(self) -> None:
        _calls.forget(self)


def fit(
    model: nn.Module | Sequence[nn.Module],
    memory: int | str | None = None,
    *,
    device: _cuda.DeviceRef | None = None,
    bank_id: BankRef = None,
) -> Fitted:
    ensure_daemon()
    fitted = Fitted(bank_id)
    for each in [model] if isinstance(model, nn.Module) else model:
        fitted.add(each.to(device) if device else each)
    return fitted
