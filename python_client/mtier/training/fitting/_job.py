"""Decides, as each step begins, how it is to meet the budget."""

from __future__ import annotations

import collections
import functools
import warnings
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from mtier import _torch
from mtier.bank_info import BankRef
from mtier.errors import MTierOutOfMemoryError, MTierWarning
from mtier.training.fitting import _calls, _late_writes, _link, _planner, _report
from mtier.training.fitting._history import History, Measured, Signature, inputs_in
from mtier.training.fitting._meter import Meter
from mtier.training.fitting._model_state import ModelState
from mtier.training.fitting._planner import State
from mtier.training.fitting._profile import Link, Plan
from mtier.training.fitting._profiler import Profiler
from mtier.training.fitting._resident import ResidentValues
from mtier.training.fitting._step import Caution, Step
from mtier.training.fitting._value import kernel_settings

# Until a step has been measured, this part of the budget is left for it, or more by `_guess`.
_LEAST_GUESS = 1 / 8
# The bytes that a step may need for each output of its widest layer. A loss over a vocabulary takes
# four float32 copies, and a gated layer with adapters eight.
_BYTES_PER_LOGIT = 16
_BYTES_PER_HIDDEN = 32
# State comes back once so many steps have had room for it.
_STEPS_REMEMBERED = 16
# After so many steps have strayed from their plans, that is taken to be the job's way.
_SURPRISES = 4


class Job:
    def __init__(self, device: torch.device, budget: int, meter: Meter, bank: BankRef) -> None:
        self.device = device
        self.budget = budget
        self.steps = 0
        #: The last step that was measured, one that learns if there has been any.
        self.latest: Measured | None = None
        self.state = ModelState(device, bank, functools.partial(_room, meter, budget))
        self.values = ResidentValues(budget, meter, bank, self.state)
        self._meter = meter
        self._bank = bank
        self._history = History()
        self._link: Link | None = None
        self._step: Step | None = None
        #: Recent steps' limits on the state: of those that learn, and of the others.
        self._limits = [collections.deque[float](maxlen=_STEPS_REMEMBERED) for _ in range(2)]
        self._strays = self._strays_in_a_row = 0
        self._recomputes = True
        self._is_compiled = False
        self._bytes_per_row = 1
        #: Autocast keeps a cast of each float32 weight that learns and stays, of half its size.
        self._castable = 0
        self._trainable: weakref.ref[torch.Tensor] | None = None

    def add(self, model: nn.Module) -> None:
        self.state.add(model)
        room = self.budget - self._other()
        self.state.limit(max(room * (1 - _LEAST_GUESS), self.state.least()))
        _calls.watch(model.modules(), self)
        widths = collections.Counter[int]()
        for module in model.modules():
            for weight in module.parameters(recurse=False):
                self._trainable = weakref.ref(weight) if weight.requires_grad else self._trainable
                is_castable = weight.requires_grad and weight.dtype is torch.float32
                self._castable += is_castable and not nn.parameter.is_lazy(weight) and weight.nbytes
                is_table = isinstance(module, (nn.Embedding, nn.EmbeddingBag))
                if not (is_table or nn.parameter.is_lazy(weight)) and weight.dim() > 1:
                    widths[max(weight.shape)] += 1
        for width, count in widths.items():
            each = _BYTES_PER_HIDDEN if count > 1 else _BYTES_PER_LOGIT
            self._bytes_per_row = max(self._bytes_per_row, width * each)

    def remove(self) -> None:
        _calls.forget(self)
        if self._step is not None:
            self._step.close()
        self._step = None
        self._meter.use_laps(on=False)
        _late_writes.forget(self.values.held)
        self.state.remove()

    def run(self, module: nn.Module, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        is_captured = self.device.type == "cuda" and torch.cuda.is_current_stream_capturing()
        if is_captured or torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
            return call(*args, **kwargs)
        if _torch.in_transform():
            with _torch.outside_transforms() as transforms:
                within = functools.partial(_torch.within_transforms, transforms, call)
                return self.run(module, within, args, kwargs)
        inputs = list(inputs_in((args, kwargs)))
        size, guess = sum(map(torch.Tensor.numel, inputs)), functools.partial(self._guess, inputs)
        if self._step is None or not self._step.is_open():
            self._is_compiled = _torch.is_compiled(module)
            with self.values.lock:
                self._step = self._begin(self._signature(module, inputs, size), guess)
        return self._step.run(functools.partial(call, *args, **kwargs), size, guess)

    def sizes(self) -> State:
        return State(self.state.sizes(), self.state.least())

    def link(self) -> Link:
        if self._link is None:
            room = _room(self._meter, self.budget)
            self._link = _link.measure(self.device, self._bank, self._meter, room)
        return self._link

    def _other(self) -> int:
        return self._meter.in_use() - self.state.held() - self.values.bytes()

    def _signature(self, module: nn.Module, inputs: list[torch.Tensor], size: int) -> Signature:
        weight = None if self._trainable is None else self._trainable()
        accumulates = weight is not None and weight.grad is not None
        autocast = torch.is_autocast_enabled(self.device.type)
        mode = module.training, accumulates, autocast, kernel_settings(self.device)
        family = id(module), tuple(each.dim() for each in inputs)
        dimensions = tuple(length for each in inputs for length in each.shape)
        return Signature(family, torch.is_grad_enabled(), mode, dimensions, size)

    def _guess(self, inputs: list[torch.Tensor]) -> int:
        """The memory that a step may need for its widest layer. An integer input is a token."""

        def rows(tensor: torch.Tensor) -> int:
            is_tokens = tensor.dim() <= 2 and not tensor.is_floating_point()
            return tensor.numel() if is_tokens else tensor.shape[:-1].numel()

        return max(map(rows, inputs), default=0) * self._bytes_per_row

    def _begin(self, signature: Signature, guess: Callable[[], int]) -> Step:
        if self._recomputes and self.values.failed_to_repeat:
            self._recomputes = False
            self._history.clear()
        if self._step is not None:
            self._step.close()
        known = self._history.covering(signature)
        plan = known and self._plan(known)
        if known and plan:
            limit, limits = plan.state_limit, self._limits[0 if signature.learns else 1]
            if known.profile.autocasts:
                limit = self._with_casts(limit, known.profile.state_limit)
            limits.append(limit)
            self.state.limit(min([*self._limits[0], *limits]))
            caution = self._caution(known, signature, is_new=self._strays < _SURPRISES)
        else:
            caution = self._begin_unplanned(signature, guess)
        profiler = None
        is_measured = not (known and plan and known.is_near(signature)) or known.is_doubted
        self._meter.use_laps(on=is_measured)
        if is_measured:
            profiler = Profiler(self._meter, self.state, self.values.least_bytes, self.values.bytes)
        planned = (known.profile, plan) if known and plan else None
        on_end = functools.partial(self._end, signature, known, self.values.stats.refused_bytes)
        return Step(self.values, self.device, caution, planned, profiler, on_end)

    def _plan(self, known: Measured) -> Plan | None:
        """The program's own tensors may take more memory now than when the step was measured."""

        def growth() -> int:
            return self._other() - known.profile.events[0].other

        state, budget, grown = self.sizes(), self.budget - known.shortfall, growth()
        if not known.has_plan(state, budget - max(grown, 0)) and self._meter.reclaim():
            grown = growth()
        known.is_doubted |= grown < -self.budget / 16
        return known.plan(state, budget - max(grown, 0), self.link)

    def plan_to_show(self, known: Measured) -> Plan | None:
        """Within a step, other tensors are in the way of planning the next."""
        return known.last_plan or known.plan(self.sizes(), self.budget, self.link)

    def _begin_unplanned(self, signature: Signature, guess: Callable[[], int]) -> Caution:
        self._meter.reclaim()
        room, known = self.budget - self._other(), self._history.nearest(signature)
        if known is None:
            needed = max(guess(), int(room * _LEAST_GUESS))
        else:
            most = max(_planner.working_sets(known.profile)) - known.profile.events[0].other
            needed = int(most * known.scale_to(signature))
        unmade = 0 if signature.learns else self.state.missing()
        free = self._with_casts(room - needed, 0 if known is None else known.profile.state_limit)
        limit = min([self.sizes().limit_for(free, unmade), *self._limits[0]])
        self.state.limit(max(limit, self.state.least()))
        if known is None:
            return Caution(0, max(needed, self._half_of_the_room()))
        return self._caution(known, signature, is_new=False)

    def _with_casts(self, limit: float, measured: float) -> float:
        """Leaves room for autocast's casts of the weights that did not stay in a measured step."""
        return limit - max(min((limit - measured) / 3, (self._castable - measured) / 2), 0)

    def _half_of_the_room(self) -> int:
        return (self._meter.room(self.budget) - self.state.missing()) // 2

    def _caution(self, known: Measured, signature: Signature, *, is_new: bool) -> Caution:
        """`is_new` says that the step may do things that have not been seen."""
        scale = known.scale_to(signature)
        growth, largest = (int(scale * each) for each in known.largest)
        return Caution(growth, max(2 * growth, self._half_of_the_room() if is_new else 0), largest)

    def _end(self, signature: Signature, known: Measured | None, refused: int, step: Step) -> None:
        self.steps += step.has_run_backward
        self._strays += step.has_strayed
        self._strays_in_a_row = run = self._strays_in_a_row + 1 if step.has_strayed else 0
        if known is not None:
            known.is_doubted = step.was_short or (run > 1 and run.bit_count() == 1)
            if self.values.shortfall and step.has_plan():
                known.note_shortfall(self.values.shortfall, self.budget)
        if step.profiler is None:
            return
        self._meter.use_laps(on=False)
        profile = step.profiler.profile()
        if not self._recomputes:
            profile = profile.without_operations()
        for event in profile.events if signature.learns and not step.has_run_backward else ():
            event.missing = 0  # they will come, in a backward pass that cannot be seen
        measured = self._history.add(signature, profile)
        if signature.learns or not (self.latest and self.latest.signature.learns):
            self.latest = measured
        if (peak := self._meter.without_margin(step.profiler.gauge.peak)) > self.budget:
            self._report_excess(measured, peak, self.values.stats.refused_bytes - refused)

    def _report_excess(self, measured: Measured, peak: int, refused: int) -> None:
        least = _planner.least_budget(measured.profile, self.sizes())
        if refused:
            raise MTierOutOfMemoryError(_report.bank_was_full(self.budget, peak, refused))
        if least > self.budget:
            raise MTierOutOfMemoryError(
                _report.too_small(self.budget, least, self.device, is_compiled=self._is_compiled)
            )
        warnings.warn(_report.overshot(self.budget, peak), MTierWarning, stacklevel=2)


def _room(meter: Meter, budget: int) -> int:
    meter.reclaim()
    return meter.room(budget)
