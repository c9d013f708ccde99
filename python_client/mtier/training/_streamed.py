"""A tensor that has a shape and a device, and whose elements come when an operation needs them.

Its views are of the same kind. So what autograd saves of a weight holds no memory, and backward and
recomputation load it again with no hooks.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any, NoReturn

import torch

from mtier import _cuda
from mtier.errors import MTierInvalidArgumentError
from mtier.training import _storage
from mtier.training._streamer import Hold, Streamer

OWN_ATTRIBUTES = ("streamer", "number", "hold", "outline", "cast")

# Those that never copy.
_VIEWS = {
    f"aten::{name}"
    for name in (
        *("alias", "as_strided", "detach", "diagonal", "expand", "permute", "select", "slice"),
        *("split", "split_with_sizes", "squeeze", "t", "transpose", "unbind", "unsqueeze", "view"),
        *("chunk", "narrow", "unfold"),
    )
}

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
# Restores the caller's autocast, which is off within __torch_dispatch__.
_as_called: Any = torch.overrides.enable_reentrant_dispatch


def _in_autocast() -> bool:
    """It switches itself off while it works, and only its depth shows that."""
    depth: int = torch.autocast_increment_nesting() - 1
    torch.autocast_decrement_nesting()
    return depth > 0


def _has_kernel(function: Any, key: str | torch._C.DispatchKey) -> bool:
    return bool(torch._C._dispatch_has_kernel_for_dispatch_key(function.name(), key))


def _may_view(function: Any) -> bool:
    """Inference mode hands over such as `reshape` whole, and a write to its result must count."""
    return (
        torch.is_inference_mode_enabled()
        and not function._schema.is_mutable
        and any(result.alias_info is not None for result in function._schema.returns)
        and _has_kernel(function, _COMPOSITE)
    )


def _autocasts_within(function: Any, operand: torch.Tensor) -> bool:
    """Whether autocast has passed it over, and is to apply to the operations that it calls."""
    whole = function._schema.name == "aten::_transformer_encoder_layer_fwd"
    return (
        (whole or torch.is_inference_mode_enabled())
        and _in_autocast()
        and not _has_kernel(function, "AutocastCUDA" if operand.is_cuda else "AutocastCPU")
    )


class StreamedTensor(torch.Tensor):
    streamer: Streamer
    number: int
    hold: Hold
    #: On the meta device: where its elements lie in the weight's storage.
    outline: torch.Tensor
    #: If it stands for autocast's copy of the weight: that copy's type.
    cast: torch.dtype | None

    @staticmethod
    def over(
        streamer: Streamer,
        number: int,
        outline: torch.Tensor | None = None,
        cast: torch.dtype | None = None,
    ) -> StreamedTensor:
        remote = streamer.remote(number)
        if outline is None:
            outline = torch.empty_strided(
                remote.shape, remote._strides, dtype=remote.dtype, device="meta"
            )
        made: StreamedTensor = torch.Tensor._make_wrapper_subclass(
            StreamedTensor,
            outline.shape,
            strides=outline.stride(),
            storage_offset=outline.storage_offset(),
            dtype=outline.dtype,
            device=remote.device,
        )
        made.streamer, made.number, made.outline, made.cast = streamer, number, outline, cast
        made.hold = streamer.hold(number)
        return made

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, function: Any, _: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function._schema.name in _VIEWS and isinstance(args[0], cls):
            return args[0]._viewed(function(args[0].outline, *args[1:], **kwargs))
        if function is torch.ops.aten._to_copy.default and args[0]._is_autocast(kwargs):
            outline = args[0].outline.to(kwargs["dtype"])
            return cls.over(args[0].streamer, args[0].number, outline, outline.dtype)
        if _may_view(function):
            with _as_called():
                return function._op_dk(_COMPOSITE, *args, **kwargs)
        written = _written(function, args, kwargs)
        streamed = list(_among([*args, *kwargs.values()]))
        storages = _load(streamed)
        real = {id(each): each._over(storages[each.streamer, each.number]) for each in streamed}
        with _as_called() if _autocasts_within(function, streamed[0]) else contextlib.nullcontext():
            result = function(
                *(_made_real(value, real) for value in args),
                **{key: _made_real(value, real) for key, value in kwargs.items()},
            )
        for tensor in written:
            tensor.streamer.store(tensor.number, storages[tensor.streamer, tensor.number])
        return next((tensor for tensor in written if real[id(tensor)] is result), result)

    def fetch(self, device: torch.device | None = None) -> torch.Tensor:
        """A copy, as an ordinary tensor."""
        whole = self.streamer.remote(self.number).prefetch(device=device, reuse=True)
        return self._over(whole.untyped_storage())

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        """As `Module.to` does. The new value is streamed in the old one's place."""
        if not isinstance(value, StreamedTensor):
            value = self.over(self.streamer, self.streamer.replace(self.number, value))
        torch._C._TensorBase.data.__set__(self, value)  # type: ignore[attr-defined]
        vars(self).update({name: getattr(value, name) for name in OWN_ATTRIBUTES})

    def data_ptr(self, *_: object, **__: object) -> NoReturn:
        raise MTierInvalidArgumentError(
            "this weight is streamed by offload_weights, so it has no address to share or to give "
            "a custom kernel. Name its module in exclude=, or use weight.clone()"
        )

    share_memory_ = __dlpack__ = data_ptr

    def tolist(self) -> Any:
        return self.fetch(_cuda.CPU).tolist()

    def numpy(self, *, force: bool = False) -> Any:
        array = self.fetch().numpy(force=force)
        array.flags.writeable = False  # a write would not reach the weight
        return array

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain().__reduce_ex__(protocol)  # type: ignore[no-untyped-call]

    def __deepcopy__(self, memo: dict[int, object]) -> torch.Tensor:
        return self._plain()

    def __repr__(self) -> str:  # type: ignore[override]
        return (
            f"StreamedTensor(shape={tuple(self.shape)}, dtype={self.dtype}, device='{self.device}')"
        )

    def _plain(self) -> torch.Tensor:
        copy = self.fetch()
        is_parameter = isinstance(self, torch.nn.Parameter)
        return torch.nn.Parameter(copy, self.requires_grad) if is_parameter else copy

    def _is_autocast(self, options: dict[str, Any]) -> bool:
        """Backward would save the copy, so it too is made only when it is needed."""
        remote = self.streamer.remote(self.number)
        return (
            _in_autocast()
            and options.keys() == {"dtype"}
            and options["dtype"] in (torch.float16, torch.bfloat16)
            and (self.cast, self.dtype, self.shape) == (None, remote.dtype, remote.shape)
            and self.stride() == remote._strides
        )

    def _over(self, storage: _storage.Storage) -> torch.Tensor:
        if self.cast is not None:
            whole = _storage.flat(storage, self.streamer.remote(self.number).dtype)
            storage = whole.to(self.cast).untyped_storage()
        return _storage.view(
            storage, self.dtype, int(self.storage_offset()), self.shape, self.stride()
        )

    def _viewed(self, outlines: Any) -> Any:
        # A view shares its base's version counter, which an inference tensor lacks.
        with torch.inference_mode(self.is_inference()):
            if isinstance(outlines, torch.Tensor):
                return self.over(self.streamer, self.number, outlines, self.cast)
            return [
                self.over(self.streamer, self.number, outline, self.cast) for outline in outlines
            ]


# PyTorch's own tree functions make cycles, which would keep each operand until a collection.
def _among(values: Iterable[object]) -> Iterator[StreamedTensor]:
    for value in values:
        if isinstance(value, StreamedTensor):
            yield value
        elif isinstance(value, (list, tuple)):
            yield from _among(value)


def _made_real(value: object, real: dict[int, torch.Tensor]) -> object:
    if isinstance(value, (list, tuple)):
        return [real.get(id(item), item) for item in value]
    return real.get(id(value), value)


def _written(function: Any, args: Any, kwargs: dict[str, Any]) -> list[StreamedTensor]:
    if not function._schema.is_mutable:
        return []
    given = [
        args[place] if place < len(args) else kwargs.get(argument.name)
        for place, argument in enumerate(function._schema.arguments)
        if argument.alias_info is not None and argument.alias_info.is_write
    ]
    written = list(_among(given))
    for tensor in written:
        tensor.streamer.check_writable()
        if tensor.cast is not None:
            raise MTierInvalidArgumentError(
                "this is a streamed weight's cast under autocast. To write it, clone it first"
            )
    if written and torch.Tag.inplace_view in function.tags:
        raise MTierInvalidArgumentError(
            f"{function} would reshape a streamed weight in place. Do that before offload_weights"
        )
    return written


def _load(tensors: list[StreamedTensor]) -> dict[tuple[Streamer, int], _storage.Storage]:
    storages: dict[tuple[Streamer, int], _storage.Storage] = {}
    for streamer in dict.fromkeys(tensor.streamer for tensor in tensors):
        numbers = list(dict.fromkeys(t.number for t in tensors if t.streamer is streamer))
        storages.update(zip(((streamer, n) for n in numbers), streamer.use(numbers)))
    return storages
