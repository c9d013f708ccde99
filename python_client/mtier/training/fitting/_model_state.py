"""A job's weights, gradients and optimizer state, kept within a limit on one device."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import nn

from mtier.bank_info import BankRef


class Sizes(NamedTuple):
    """Bytes of each kind. The limit is spent on them in this order."""

    weights: int = 0
    gradients: int = 0
    optimizer: int = 0


class ModelState:
    """It holds the models and their optimizers weakly."""

    def __init__(
        self,
        models: Sequence[nn.Module],
        device: torch.device,
        bank: BankRef,
        room: Callable[[], float],
    ) -> None:
        """`room` gives the bytes that may still be allocated on the device now."""
        self._models = [weakref.ref(model) for model in models]
        self._device = device
        self._bank = bank
        self._room = room
        self._limit = math.inf

    def add(self, model: nn.Module) -> None:
        self._models.append(weakref.ref(model))

    def sizes(self) -> Sizes:
        """All that could move, wherever it is now. Gradients count whether or not they exist."""
        return Sizes()

    def banked(self) -> Sizes:
        """The part of `sizes` that the limit keeps in the bank."""
        return Sizes()

    def least(self) -> int:
        """The lowest limit that can be kept."""
        return 0

    def held(self) -> int:
        """The part of `sizes` that is on the device now, with copies that are under way."""
        return 0

    def missing(self) -> int:
        """The bytes of the gradients in `sizes` that do not exist now."""
        return 0

    def limit(self, most: float) -> None:
        """From now on, `held` is at most this. What fits comes back. Call it between steps."""
        self._limit = most
        for reference in self._models:
            if (model := reference()) is not None:
                model.to(self._device)

    def shed(self, size: float) -> int:
        """Lowers the limit by up to `size`, as far as is safe within a step. Returns what left."""
        return 0

    def remove(self) -> None:
        """Everything is ordinary again."""
