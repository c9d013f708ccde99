"""Gives a model its own copy of a tensor that views a share on a GPU, before training writes it.

Such memory is read-only, and a GPU has no page faults by which to copy it. So this stands where
PyTorch is about to write: at a gradient, a step, the start of training, a load, and DDP's start.
A module in eval mode has no hook, which would keep it from being compiled, scripted or pickled.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Container, Iterable, Iterator
from typing import Any, Callable

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from mtier import _layout
from mtier._block import Block

_shares: weakref.WeakKeyDictionary[Block, range] = weakref.WeakKeyDictionary()


def _is_view(tensor: object) -> bool:
    return (
        isinstance(tensor, torch.Tensor)
        and type(tensor) in _layout.PLAIN_TYPES
        and tensor.is_cuda
        and tensor.layout is torch.strided
        and any(tensor.data_ptr() in addresses for addresses in _shares.values())
    )


def _copy(tensor: torch.Tensor) -> None:
    if _is_view(tensor):
        with torch.inference_mode(tensor.is_inference()):
            tensor.data = tensor.detach().clone()
        torch.cuda.current_stream(tensor.device).synchronize()  # its next use may be on any stream


def copy_views(tensors: Iterable[torch.Tensor]) -> None:
    for tensor in tensors if _shares else ():
        _copy(tensor)


def _buffers(module: nn.Module) -> Iterator[torch.Tensor]:
    for value in (*module._buffers.values(), *vars(module).values()):
        if isinstance(value, torch.Tensor):
            yield value


def _before_train(module: nn.Module, mode: bool = True) -> None:
    if mode:
        copy_views(_buffers(module))
    hooks = vars(module).get("_forward_pre_hooks", {})
    for key in [key for key, hook in hooks.items() if hook is _before_first_forward]:
        del hooks[key]


def _before_first_forward(module: nn.Module, _: object) -> None:
    """Of a module that was in training mode when it was attached, as a new one is."""
    if module.training:
        _before_train(module)


def _before_load(
    module: nn.Module, state_dict: dict[str, object], prefix: str, *_: object, **__: object
) -> None:
    own = {**module._parameters, **module._buffers}
    copy_views(t for name, t in own.items() if t is not None and prefix + name in state_dict)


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


def _precede(owner: object, name: str, hook: Callable[..., None]) -> None:
    original = getattr(owner, name)

    @functools.wraps(original)
    def both(*args: Any, **kwargs: Any) -> Any:
        hook(*args, **kwargs)
        return original(*args, **kwargs)

    setattr(owner, name, both)


@functools.cache
def _hook_process() -> None:
    register_optimizer_step_pre_hook(_before_step)
    _precede(nn.Module, "train", _before_train)
    _precede(nn.Module, "_load_from_state_dict", _before_load)
    if torch.distributed.is_available():
        ddp = nn.parallel.distributed
        _precede(ddp, "_sync_module_states", _before_ddp_sync)
        _precede(ddp.DistributedDataParallel, "_sync_module_buffers", _before_ddp_buffer_sync)


def protect(block: Block, modules: Iterable[nn.Module]) -> None:
    """`block` is a share in a gpu bank, and `modules` may have views of it."""
    info = block.describe()
    _shares[block] = range(info.address, info.address + info.bytes)
    _hook_process()
    for module in modules:
        if module.training and any(map(_is_view, _buffers(module))):
            # First, since another hook may write, as spectral_norm's does.
            module.register_forward_pre_hook(_before_first_forward, prepend=True)
        for parameter in filter(_is_view, module.parameters(recurse=False)):
            can_learn = parameter.is_floating_point() or parameter.is_complex()
            # For updates written by hand. PyTorch 2.0 lacks it.
            if can_learn and hasattr(parameter, "register_post_accumulate_grad_hook"):
                learns = parameter.requires_grad  # a frozen one may be thawed
                parameter.requires_grad_().register_post_accumulate_grad_hook(_copy)  # type: ignore[no-untyped-call]
                parameter.requires_grad_(learns)
