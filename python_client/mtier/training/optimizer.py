"""An optimizer whose state lives in a bank."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer

from mtier import _torch
from mtier.bank_info import BankRef, memory_allocated, parse_size
from mtier.errors import MTierInvalidArgumentError
from mtier.training import _memory, _parked_guards
from mtier.training._optimizer_classes import is_known, is_patched, with_wrapped, without_hooks
from mtier.training._optimizer_offloader import StateOffloader, check_can_move
from mtier.training._optimizer_state import State
from mtier.training._util import require_recent_pytorch

# GradScaler sets these for the step of a fused optimizer.
_SCALER_ATTRIBUTES = ("grad_scale", "found_inf")


def _check(optimizer: object) -> None:
    if isinstance(optimizer, OffloadOptimizer) or not isinstance(optimizer, Optimizer):
        raise MTierInvalidArgumentError(
            f"the optimizer is a {type(optimizer).__name__}. Give a plain torch.optim.Optimizer"
        )
    if any(isinstance(each.state, State) for each in with_wrapped(optimizer)):
        raise MTierInvalidArgumentError("this optimizer is offloaded already. Use that wrapper")
    _parked_guards.check_unparked(p for group in optimizer.param_groups for p in group["params"])
    masters = getattr(optimizer, "param_groups_master", ())
    if any(master is not None for group in masters for master in group["params"]):
        raise MTierInvalidArgumentError(
            f"{type(optimizer).__name__} gives native code all of its state at once, with master "
            "weights that it finds by their place in a group. Use master_weights=False, or an "
            "optimizer that keeps them in its state"
        )


class OffloadOptimizer(Optimizer):
    """Steps as the optimizer that it wraps does, bit for bit, with the state in a bank.

        optimizer = mtier.OffloadOptimizer(torch.optim.AdamW(model.parameters()))

    PyTorch's own optimizers step a bucket of parameters at a time, while the next bucket's state
    loads. Any other steps once, and its state is loaded as it is touched. What a bank will not take
    stays, with a warning. Those that treat each element alone step a large parameter in slices.

    Args:
        optimizer: Its groups, defaults, state and hooks are shared with this.
        bank_id: As for `offload`.
        bucket_bytes: Of the parameters that step together. By default a 32nd of them all, up to
            128 MiB.
        per_parameter: It treats each parameter alone, so it too may step in buckets, which is
            faster.
        unrelated_graphs: As for `park`, if the optimizer has state already.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        bank_id: BankRef = None,
        *,
        bucket_bytes: int | str | None = None,
        per_parameter: bool = False,
        unrelated_graphs: bool = False,
    ) -> None:
        require_recent_pytorch("OffloadOptimizer")
        _check(optimizer)
        if not unrelated_graphs:
            check_can_move(optimizer)
        size = None if bucket_bytes is None else parse_size(bucket_bytes)
        memory_allocated(bank_id)  # so that a wrong bank, or no daemon, is an error now
        self._per_parameter = per_parameter
        self._offloader = StateOffloader(optimizer, bank_id, size)
        self.stats = self._offloader.pager.stats
        #: The one that it wraps.
        self.optimizer = optimizer
        self._offloader.page_out()
        _memory.trim_heap()

    def __getattr__(self, name: str) -> Any:
        if name == "optimizer":
            raise AttributeError(name)
        return getattr(self.optimizer, name)

    def __setattr__(self, name: str, value: Any) -> None:
        # A scheduler replaces `step`, and means this one's.
        inner = vars(self).get("optimizer")
        shared = name in _SCALER_ATTRIBUTES or (
            inner is not None and name != "step" and name in vars(inner)
        )
        object.__setattr__(self.optimizer if shared else self, name, value)

    def __delattr__(self, name: str) -> None:
        object.__delattr__(self.optimizer if name in _SCALER_ATTRIBUTES else self, name)

    def __reduce__(self) -> tuple[Any, ...]:
        """The wrapped optimizer is saved with plain dicts and tensors, and wrapped again."""
        own = self._offloader
        return _rewrap, (self.optimizer, own.pager.bank, own.bucket_bytes, self._per_parameter)

    def __repr__(self) -> str:
        return f"OffloadOptimizer({self.optimizer!r})"

    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        """As the wrapped optimizer's."""
        self.optimizer.zero_grad(*args, **kwargs)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """As the wrapped optimizer's."""
        self.optimizer.add_param_group(param_group)

    def step(self, closure: Callable[[], Any] | None = None, **options: Any) -> Any:
        """As the wrapped optimizer's. If it raises, some parameters may have stepped."""
        inner, args = self.optimizer, () if closure is None else (closure,)
        _torch.note_stepped(inner)
        with self._offloader.stepping():
            if self._steps_in_buckets():
                bare = without_hooks(type(inner).step)
                step = functools.partial(self._offloader.step_in_buckets, bare)
                return Optimizer.profile_hook_step(step)(inner, *args, **options)
            with self._offloader.whole():
                return inner.step(*args, **options)

    def _steps_in_buckets(self) -> bool:
        inner = self.optimizer
        alone = self._per_parameter or is_known(type(inner), type(inner).step)
        return alone and not is_patched(inner) and len(with_wrapped(inner)) == 1

    def state_dict(self) -> dict[str, Any]:
        """As in PyTorch, it refers to the live state. That stays in the bank while it is saved."""
        return self._offloader.save(self.optimizer.state_dict)

    def load_state_dict(self, state_dict: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        """As the wrapped optimizer's. The tensors are copied straight to the bank."""
        return self._offloader.load(self.optimizer.load_state_dict, state_dict, *args, **kwargs)


def _rewrap(
    optimizer: Optimizer, bank: BankRef, bucket_bytes: int | None, per_parameter: bool
) -> OffloadOptimizer:
    return OffloadOptimizer(optimizer, bank, bucket_bytes=bucket_bytes, per_parameter=per_parameter)
