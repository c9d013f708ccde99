"""The helpers as a script would add them, so that one loop runs with any of them or with none."""

import contextlib

import torch

import mtier
from tests.training.support import everything, tune_little

EACH = ["activations", "optimizer", "weights", "park"]
ALL = "+".join(EACH)


class Helpers:
    """`names` decides what is frozen even when they are not `used`, so that a baseline matches."""

    def __init__(self, names, used=True):
        self._freezes = "weights" in names
        self._names = names.split("+") if used else []
        self._moved = []

    def model(self, model):
        if self._freezes:
            tune_little(model)
        if "weights" in self._names:
            self._moved.append(mtier.offload_weights(model))
        return model

    def optimizer(self, model, **options):
        optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], **options)
        if "optimizer" in self._names:
            optimizer = mtier.OffloadOptimizer(optimizer, bucket_bytes="10KiB")
            self._moved.append(optimizer)
        return optimizer

    def forward(self):
        if "activations" not in self._names:
            return contextlib.nullcontext()
        self._moved.append(everything())
        return self._moved[-1]

    def pause(self, model, optimizer):
        """Returns the bytes that were freed."""
        if "park" not in self._names:
            return 0
        with mtier.park(model, optimizer) as parked:
            assert parked.size > 0
            return parked.size

    def check(self):
        """That none of them passed by doing nothing."""
        assert all(helper.stats.offloaded_bytes > 0 for helper in self._moved)
