"""Hooks that run before a write to a model's tensor, in a process that views a share on a GPU.

They are on a parameter's in-place methods and aliases, and where PyTorch is about to write: at a
gradient, a step, the start of training, a load, and DDP's start. A model's tensors keep their
classes, and a module in eval mode has no hook. A subclass or a hook would slow inference, or keep
the model from being compiled, scripted or pickled.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
from collections.abc import Callable, Container, Iterable, Iterator
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from mtier import _torch
from mtier._copy_on_write import ShareView, copy_view, copy_views, guard, is_in_place, track_view
from mtier._dynamo import is_tracing

_VIEW_METHODS = "__getitem__ detach diagonal flatten narrow reshape select view"

_is_suspended = contextvars.ContextVar("is_suspended", default=False)


@contextlib.contextmanager
def suspended() -> Iterator[None]:
    """For a caller that sees each write to a model's tensors, and calls `copy_views` itself."""
    token = _is_suspended.set(True)
    try:
        yield
    finally:
        _is_suspended.reset(token)


def _buffers(module: nn.Module) -> Iterator[torch.Tensor]:
    for value in (*_torch.buffers(module).values(), *vars(module).values()):
        if isinstance(value, torch.Tensor):
            yield value


def _before_train(module: nn.Module, mode: bool = True) -> None:
    if mode:
        copy_views(_buffers(module))
    hooks = vars(module).get(_torch.FORWARD_PRE_HOOKS, {})
    for key in [key for key, hook in hooks.items() if hook is _before_first_forward]:
        del hooks[key]


def _before_first_forward(module: nn.Module, _: object) -> None:
    """For a module that was attached in training mode, and so may never be told to `train`."""
    if module.training:
        _before_train(module)


def _before_write(parameter: nn.Parameter, *_: object, **__: object) -> None:
    if not _is_suspended.get():
        copy_view(parameter)


def _before_load(
    module: nn.Module, state_dict: dict[str, object], prefix: str, *_: object, **__: object
) -> None:
    if not _is_suspended.get():
        own = {**_torch.parameters(module), **_torch.buffers(module)}
        copy_views(tensor for name, tensor in own.items() if prefix + name in state_dict)


def _before_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    groups = optimizer.param_groups
    copy_views(p for group in groups for p in group["params"] if p.grad is not None)


def _before_ddp_sync(
    module: nn.Module, *, params_and_buffers_to_ignore: Container[str], **_: object
) -> None:
    """DDP begins by writing rank 0's tensors over everyone's, unless it is told not to."""
    named = (*module.named_parameters(), *module.named_buffers())
    copy_views(tensor for name, tensor in named if name not in params_and_buffers_to_ignore)


def _before_ddp_buffer_sync(
    ddp: nn.parallel.DistributedDataParallel, *_: object, **__: object
) -> None:
    copy_views(ddp.modules_buffers)


def _call_before(owner: object, name: str, hook: Callable[..., None]) -> None:
    original = getattr(owner, name)

    @functools.wraps(original)
    def both(*args: Any, **kwargs: Any) -> Any:
        if not is_tracing():
            hook(*args, **kwargs)
        return original(*args, **kwargs)

    setattr(owner, name, both)


def _guarding(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        view = method(*args, **kwargs)
        return view if is_tracing() else guard(view)

    return guarded


def _guard_aliases() -> None:
    """Makes a `ShareView` of what a parameter's `data` and view methods and `state_dict` give."""
    kind: Any = nn.Parameter
    data, detach, new = kind.data, kind.detach, kind.__new__
    save = getattr(nn.Module, _torch.SAVE_METHOD)

    def new_plain(cls: type, data: Any = None, *args: Any, **kwargs: Any) -> Any:
        if type(data) is not ShareView:
            return new(cls, data, *args, **kwargs)
        track_view(parameter := new(cls, data.mtier_source(), *args, **kwargs))
        return parameter

    def save_guarded(module: nn.Module, destination: Any, prefix: str, keep_vars: bool) -> None:
        save(module, destination, prefix, keep_vars)
        for name, _ in () if keep_vars or is_tracing() else _torch.buffers(module).items():
            guard(destination.get(prefix + name))

    def get_data(parameter: nn.Parameter) -> Any:
        # Through `super`, since `fit` may be watching the attribute of Tensor.
        return detach(parameter) if is_tracing() else guard(super(kind, parameter).data)

    kind.data = property(get_data, data.__set__)
    for name in _VIEW_METHODS.split():
        setattr(kind, name, _guarding(getattr(kind, name)))
    kind.__new__ = staticmethod(new_plain)
    setattr(nn.Module, _torch.SAVE_METHOD, functools.wraps(save)(save_guarded))


@functools.cache
def install() -> None:
    register_optimizer_step_pre_hook(_before_step)
    _call_before(nn.Module, "train", _before_train)
    _call_before(nn.Module, _torch.LOAD_METHOD, _before_load)
    for name in filter(is_in_place, dir(torch.Tensor)):
        _call_before(nn.Parameter, name, _before_write)
    _guard_aliases()
    if torch.distributed.is_available():
        ddp = nn.parallel.distributed
        _call_before(ddp, _torch.DDP_SYNC_STATES, _before_ddp_sync)
        _call_before(ddp.DistributedDataParallel, _torch.DDP_SYNC_BUFFERS, _before_ddp_buffer_sync)


def _copy_at_gradient(parameter: Any) -> None:
    """For updates written by hand. PyTorch 2.0 lacks the hook."""
    can_have_grad = parameter.is_floating_point() or parameter.is_complex()
    hooks = getattr(parameter, _torch.POST_ACCUMULATE_HOOKS, None) or {}
    is_new = (
        hasattr(parameter, "register_post_accumulate_grad_hook") and copy_view not in hooks.values()
    )
    if can_have_grad and is_new:
        needs_grad = parameter.requires_grad  # a frozen one may be thawed
        parameter.requires_grad_().register_post_accumulate_grad_hook(copy_view)
        parameter.requires_grad_(needs_grad)


def protect(modules: Iterable[nn.Module]) -> None:
    """Adds the hooks that these modules need, if their tensors view a share."""
    for module in modules:
        buffers = list(filter(track_view, _buffers(module)))
        parameters = list(filter(track_view, module.parameters(recurse=False)))
        if module.training and buffers:
            # First, since another hook may write, as spectral_norm's does.
            module.register_forward_pre_hook(_before_first_forward, prepend=True)
        for parameter in parameters:
            _copy_at_gradient(parameter)
