"""Giving a model's tensor other data, while it stays the object that others know."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from mtier import _torch
from mtier._aliases import Place, is_wrapper


def _attributes(tensor: torch.Tensor) -> dict[str, Any]:
    """The attributes that the program gave it, without those that a wrapper's class declares."""
    own = {_torch.IS_PARAM}
    if is_wrapper(tensor):
        own.update(*(vars(kind).get("__annotations__", ()) for kind in type(tensor).__mro__))
        if hasattr(tensor, "__tensor_flatten__"):
            own.update(tensor.__tensor_flatten__()[0])
    return {name: value for name, value in vars(tensor).items() if name not in own}


def _replacement(tensor: torch.Tensor, data: torch.Tensor) -> torch.Tensor:
    """A new object, with the class and the attributes that `tensor` is to have."""
    new = data.detach()
    if is_wrapper(data):
        if isinstance(tensor, nn.Parameter):
            setattr(new, _torch.IS_PARAM, True)
    elif isinstance(data, nn.Parameter):
        new = _torch.make_subclass(type(data), new)
    elif not is_wrapper(tensor):
        new = _torch.make_subclass(type(tensor), new)
    elif isinstance(tensor, nn.Parameter):
        new = nn.Parameter(new, requires_grad=False)
    of_data = vars(data) if isinstance(data, nn.Parameter) else {}
    vars(new).update({**of_data, **_attributes(tensor), **vars(new)})
    return new


def _can_set_data(tensor: torch.Tensor, data: torch.Tensor) -> bool:
    return (
        not (is_wrapper(tensor) or is_wrapper(data))
        and (type(data) is type(tensor) or not isinstance(data, nn.Parameter))
        and tensor.is_inference() == data.is_inference()
        and _torch.can_set_data(tensor, data)
    )


def _put(tensor: torch.Tensor, places: list[Place]) -> None:
    for owner, attribute in places:
        # The slow way is needed only by modules that watch their attributes, as RNNs do.
        parameters = _torch.parameters(owner)
        if type(owner).__setattr__ is nn.Module.__setattr__ and attribute in parameters:
            parameters[attribute] = tensor
        else:
            setattr(owner, attribute, tensor)


def replace_data(tensor: torch.Tensor, data: torch.Tensor, places: list[Place]) -> torch.Tensor:
    """Makes `tensor` have the type and contents of `data`, and returns what the places then hold.

    That is `tensor` itself if PyTorch allows, since an optimizer may list it. Its attributes,
    hooks, gradient and `requires_grad` stay. So does its class, unless either is a wrapper or
    `data` is a Parameter.
    """
    can_have_grad = data.is_floating_point() or data.is_complex()
    needs_grad = tensor.requires_grad and can_have_grad
    grad = tensor.grad if tensor.is_leaf else None
    if _can_set_data(tensor, data):
        # TorchScript and DDP hold what lies behind the object, and only this way keeps that.
        if not can_have_grad:
            tensor.requires_grad_(False)
        tensor.data = data
    else:
        hooks = {name: getattr(tensor, name, None) for name in _torch.GRADIENT_HOOKS}
        new = _replacement(tensor, data)
        if _torch.swap_contents is None:
            tensor = new
        else:
            tensor.__class__, new.__class__ = new.__class__, tensor.__class__
            tensor.__dict__, new.__dict__ = new.__dict__, tensor.__dict__
            _torch.swap_contents(tensor, new)
        for name, registered in hooks.items():
            if registered is not None and can_have_grad:
                setattr(tensor.requires_grad_(), name, registered)
        tensor.requires_grad_(needs_grad)
        _put(tensor, places)
    if grad is not None:
        fits = can_have_grad and not grad.is_meta and grad.shape == data.shape
        tensor.grad = grad.to(data.device, data.dtype) if fits else None
    return tensor
