"""torch.ops.mtier: operators that write their outputs and return nothing.

They are made with `Library`, which PyTorch 2.0 has and which imports nothing more. What can be
checked without memory is also checked for meta tensors, and so when a graph is compiled.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping

import torch

from mtier import _layout, _torch
from mtier.cuda import kernels
from mtier.errors import MTierInvalidArgumentError

_Named = Mapping[str, torch.Tensor | None]


def _check(named: _Named, *, one_device: bool = True) -> None:
    tensors = {name: tensor for name, tensor in named.items() if tensor is not None}
    for name, tensor in tensors.items():
        if tensor.layout is not torch.strided or not tensor.is_contiguous():
            raise MTierInvalidArgumentError(f"{name} is not contiguous. Give one that is")
        if tensor.requires_grad and torch.is_grad_enabled():
            raise MTierInvalidArgumentError(
                f"{name} requires grad, and this operator has no derivative. Call it inside an "
                "autograd.Function, or under torch.no_grad()"
            )
        if not tensor.is_meta:
            _layout.check_movable(tensor, name)
    if one_device and len({tensor.device for tensor in tensors.values()}) > 1:
        places = ", ".join(f"{name} on {tensor.device}" for name, tensor in tensors.items())
        raise MTierInvalidArgumentError(f"a kernel runs on one GPU, and was given {places}")


def _leading(named: _Named) -> list[torch.Tensor]:
    given = [tensor for tensor in named.values() if tensor is not None]
    for name, tensor in list(named.items())[: len(given)]:
        if tensor is None:
            raise MTierInvalidArgumentError(
                f"{name} is None, and a later one is not. Close the gap"
            )
    return given


def _run(
    kernel_id: int,
    outputs: _Named,
    inputs: _Named,
    sideband: torch.Tensor | None,
    options: kernels.Options,
) -> None:
    _check({**outputs, **inputs, "sideband_tensor": sideband})
    written, read = _leading(outputs), _leading(inputs)
    if not written:
        raise MTierInvalidArgumentError("out0 is None. A kernel has at least one output")
    if not written[0].is_meta:
        kernels.launch(kernel_id, written, read, sideband, options)
        _torch.mark_written((*written, *([] if sideband is None else [sideband])))


def _memcpy(dst: torch.Tensor, src: torch.Tensor) -> None:
    _check({"dst": dst, "src": src}, one_device=dst.is_meta or src.is_meta)
    if dst.dtype is not src.dtype or dst.numel() < src.numel():
        raise MTierInvalidArgumentError(
            f"dst has {dst.numel()} elements of {dst.dtype}, and src {src.numel()} of {src.dtype}. "
            "Give a dst of the same dtype that is at least as long"
        )
    if dst.is_meta:
        return
    if (
        dst.device == src.device
        and 0 < abs(dst.data_ptr() - src.data_ptr()) < src.numel() * src.element_size()
    ):
        raise MTierInvalidArgumentError("dst and src overlap. Copy a clone")
    if dst.is_cuda and dst.device == src.device:
        kernels.launch(kernels.COPY_KERNEL, [dst], [src], None, kernels.Options())
    else:
        _layout.copy(dst.detach().view(-1)[: src.numel()], src.detach().view(-1))
    _torch.mark_written((dst,))


def _one_to_one(kernel_id: int, dst: torch.Tensor, src: torch.Tensor) -> None:
    _run(kernel_id, {"dst": dst}, {"src": src}, None, kernels.Options())


def _elementwise(
    kernel_id: int,
    out0: torch.Tensor | None,
    out1: torch.Tensor | None,
    out2: torch.Tensor | None,
    out3: torch.Tensor | None,
    in0: torch.Tensor | None,
    in1: torch.Tensor | None,
    in2: torch.Tensor | None,
    in3: torch.Tensor | None,
    sideband_tensor: torch.Tensor | None = None,
    sideband_value: int = 0,
    parallel_chunks: int = 0,
    forced_sm_per_side: int = 0,
) -> None:
    outputs = {"out0": out0, "out1": out1, "out2": out2, "out3": out3}
    inputs = {"in0": in0, "in1": in1, "in2": in2, "in3": in3}
    options = kernels.Options(sideband_value, parallel_chunks, forced_sm_per_side)
    _run(kernel_id, outputs, inputs, sideband_tensor, options)


_OPERATORS = {
    "memcpy(Tensor(a!) dst, Tensor src) -> ()": _memcpy,
    "one_to_one(int kernel_id, Tensor(a!) dst, Tensor src) -> ()": _one_to_one,
    "elementwise(int kernel_id, Tensor(a!)? out0, Tensor(b!)? out1, Tensor(c!)? out2, "
    "Tensor(d!)? out3, Tensor? in0, Tensor? in1, Tensor? in2, Tensor? in3, "
    "Tensor(e!)? sideband_tensor=None, SymInt sideband_value=0, int parallel_chunks=0, "
    "int forced_sm_per_side=0) -> ()": _elementwise,
}


def _resolving(name: str) -> Callable[..., None]:
    """For lazily conjugated or negated tensors. PyTorch's own fallback cannot write to them."""

    def run(*arguments: object, **named: object) -> None:
        operator = getattr(torch.ops.mtier, name).default
        resolved = list(arguments)
        for index, (value, formal) in enumerate(zip(arguments, _torch.schema(operator).arguments)):
            if isinstance(value, torch.Tensor) and (value.is_conj() or value.is_neg()):
                if formal.alias_info is not None:
                    raise MTierInvalidArgumentError(
                        f"{formal.name} is a conjugated or negated view, and cannot be written. "
                        "Give a plain tensor"
                    )
                resolved[index] = value.resolve_conj().resolve_neg()
        operator(*resolved, **named)

    return run


def _define() -> torch.library.Library:
    library = torch.library.Library("mtier", "DEF")  # type: ignore[no-untyped-call]
    tag = getattr(torch.Tag, "pt2_compliant_tag", None)  # from PyTorch 2.2
    for schema, function in _OPERATORS.items():
        name = library.define(schema, **({} if tag is None else {"tags": (tag,)}))  # type: ignore[no-untyped-call]
        for key in ("CompositeExplicitAutograd", "Meta"):
            library.impl(name, function, key)  # type: ignore[no-untyped-call]
        for key in ("Conjugate", "Negative"):
            library.impl(name, _resolving(name), key)  # type: ignore[no-untyped-call]
    return library


# The operators last as long as this does.
_library = _define()
