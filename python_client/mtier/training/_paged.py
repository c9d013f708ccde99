"""A tensor that has a shape and a device, and whose elements come when an operation needs them.

Its views are of the same kind. So what autograd saves of a weight holds no memory, and backward and
recomputation load it again with no hooks. Whatever needs real memory, such as NumPy, is given an
ordinary tensor, and the storage then stays in memory for as long as that lives.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from mtier import _cuda, _torch
from mtier.training import _mapping, _operators, _storage
from mtier.training._pager import Cast, PagedStorage, Pager
from mtier.training._storage import Storage

_NO_ADDRESS = (
    "mtier keeps this tensor in a bank, so a C++ extension cannot take its address. Give the "
    "extension its clone(). Or give OffloadOptimizer per_parameter=True, or name the weight's "
    "module in exclude= of offload_weights"
)


@dataclasses.dataclass
class _Link:
    """It hangs on the tensor's own empty storage, since programs copy a tensor's attributes."""

    paged: PagedStorage
    #: Whether the tensor comes from a `state_dict()`.
    to_save: bool
    #: Keeps an address that was given out valid.
    pin: Storage | None = None


class PagedTensor(torch.Tensor):
    #: What it is once it has memory, if it is a parameter.
    kind: type[nn.Parameter] = nn.Parameter

    @classmethod
    def over(cls, paged: PagedStorage, like: torch.Tensor, *, to_save: bool = False) -> PagedTensor:
        """`like` says where the elements lie."""
        made: PagedTensor = _torch.make_wrapper_subclass(
            cls,
            like.shape,
            strides=like.stride(),
            storage_offset=like.storage_offset(),
            dtype=like.dtype,
            device=paged.device,
        )
        _operators.before_setting_data(_lend_memory)
        empty = torch.Tensor.untyped_storage(made)
        _torch.forbid_data_ptr(_torch.storage_key(empty), _NO_ADDRESS)
        vars(empty)["link"] = _Link(paged, to_save)
        return _storage.with_bits_of(like, made)

    @staticmethod
    def adopt(pager: Pager, tensor: torch.Tensor) -> PagedTensor:
        """A view of an ordinary tensor, whose memory leaves once no ordinary tensor views it."""
        return PagedTensor.over(pager.adopt(tensor.untyped_storage()), tensor)

    @property
    def paged(self) -> PagedStorage:
        return self._link.paged

    @property
    def _link(self) -> _Link:
        link: _Link = vars(torch.Tensor.untyped_storage(self))["link"]
        return link

    def on(self, memory: Storage) -> torch.Tensor:
        """The ordinary tensor that this is, if `memory` has its storage's bytes."""
        offset = int(self.storage_offset())
        with _torch.inference_mode(self.is_inference()):
            view = _storage.view(memory, self.dtype, offset, self.shape, self.stride())
        return _storage.with_bits_of(self, view)

    def for_state_dict(self) -> PagedTensor:
        return PagedTensor.over(self.paged, self, to_save=True)

    def mtier_source(self) -> torch.Tensor:
        """For `offload` and `publish`, which may hold a whole model at once."""
        return self._exposed_as(to_save=True)

    __torch_function__ = _torch.disabled_torch_function

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operator: Any, _: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if _operators.always_views(operator):
            return args[0]._view(operator, args[1:], kwargs)
        if _operators.may_view(operator):  # inference mode hands these over whole
            return _operators.decompose(operator, args, kwargs)
        if operator is _torch.aten("to_copy"):
            return args[0]._copy(kwargs)
        if _operators.is_foreach(operator):
            return _run_foreach(operator, args, kwargs)
        return _run(operator, args, kwargs)

    def _outline(self) -> torch.Tensor:
        return self.on(Storage(self.paged.size, device="meta"))  # type: ignore[no-untyped-call]

    def _view(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        outline = self._outline()
        # A view shares its base's version counter, which an inference tensor lacks.
        with _torch.inference_mode(self.is_inference()):
            over = functools.partial(PagedTensor.over, self.paged, to_save=self._is_to_save())
            return _operators.map_tensors(over, operator(outline, *args, **kwargs))

    def _copy(self, options: dict[str, Any]) -> torch.Tensor:
        source, dtype = self.paged, options.get("dtype")
        if (
            options.keys() == {"dtype"}
            and dtype in (torch.float16, torch.bfloat16)
            and _operators.in_autocast()
            and source.memory is None
            and source.cast is None
            and _storage.fills(self, source.size)
        ):
            # Backward would save autocast's copy, so that too is made only when it is needed.
            like = torch.empty_strided(self.shape, self.stride(), dtype=dtype, device="meta")
            cast = PagedStorage(source.pager, source.device, like.nbytes)
            cast.cast = Cast(source, self.dtype, like.dtype)
            source.casts.add(cast)
            return PagedTensor.over(cast, like)
        if self._is_to_save() and self.is_cuda and options.get("device") == _cuda.CPU:
            like = _torch.aten("to_copy")(self._outline(), **{**options, "device": "meta"})
            if like.nbytes:
                layout = like.dtype, 0, like.shape, like.stride()
                values = self.on(source.get()) if source.is_mapped() else self._read()
                memory = _mapping.in_file(
                    like.nbytes, lambda file: _storage.view(file, *layout).copy_(values)
                )
                return _storage.view(memory, *layout)
        copy: torch.Tensor = _run(_torch.aten("to_copy"), [self], options)
        return copy

    @property
    def data(self) -> torch.Tensor:
        with _torch.inference_mode(self.is_inference()):
            return PagedTensor.over(self.paged, self, to_save=self._is_to_save())

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        """As `Module.to` does. The new value is paged in the old one's place."""
        pager = self.paged.pager
        if not isinstance(value, PagedTensor):
            torch.empty(0).data = value  # which raises for what cannot be a tensor's data
            value = self.adopt(pager, value)
        self._become(value)
        pager.after_write()

    def _become(self, other: PagedTensor) -> None:
        with _torch.inference_mode(self.is_inference()):
            alias = PagedTensor.over(other.paged, other, to_save=self._link.to_save)
            _torch.set_data(self, alias)

    def _exposed(self) -> torch.Tensor:
        return self._exposed_as(to_save=self._is_to_save())

    def _exposed_as(self, *, to_save: bool) -> torch.Tensor:
        with self.paged.pager.lock:
            return self.on(self.paged.pager.expose(self.paged, to_save=to_save))

    def _is_to_save(self) -> bool:
        return self._link.to_save and not isinstance(self, nn.Parameter)

    def _fixed(self) -> torch.Tensor:
        tensor = self._exposed_as(to_save=False)
        _storage.fix_address(tensor.untyped_storage())
        self.paged.pager.note_fixed()
        return tensor

    @property
    def __cuda_array_interface__(self) -> Any:
        if not self.is_cuda:
            raise AttributeError("a CPU tensor has no __cuda_array_interface__")
        return self._fixed().__cuda_array_interface__

    def untyped_storage(self) -> Storage:
        _holder = self._exposed() if self._is_to_save() else self._fixed()
        self._link.pin = pin = self.paged.pin()
        return pin

    def data_ptr(self) -> int:
        return self.on(self.untyped_storage()).data_ptr()

    def share_memory_(self) -> PagedTensor:
        self._exposed().share_memory_()  # type: ignore[no-untyped-call]
        return self

    def is_shared(self) -> bool:
        memory = self.paged.memory
        return self.is_cuda or (memory is not None and _storage.is_shared(memory))

    def numpy(self, *, force: bool = False) -> Any:
        return (self._read() if self.is_cuda else self._exposed()).numpy(force=force)

    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any:
        return self._exposed_as(to_save=False).__dlpack__(*args, **kwargs)

    def _read(self) -> torch.Tensor:
        return self.on(*self.paged.pager.use([self.paged]))

    def tolist(self) -> Any:
        return self._read().tolist()

    def _ordinary(self, data: torch.Tensor) -> torch.Tensor:
        """`data`, with this one's kind and attributes."""
        kind = self.kind if isinstance(self, nn.Parameter) else torch.Tensor
        made: torch.Tensor = _torch.make_subclass(kind, data, self.requires_grad)
        vars(made).update(
            {key: value for key, value in vars(self).items() if key != _torch.IS_PARAM}
        )
        return made

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._ordinary(self.mtier_source()).__reduce_ex__(protocol)  # type: ignore[no-untyped-call]

    def __copy__(self) -> torch.Tensor:
        alias = self.data.requires_grad_(self.requires_grad)
        alias.__class__ = type(self)
        vars(alias).update(vars(self))
        return alias

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        if isinstance(self, nn.Parameter):
            return self._ordinary(self._read()).__deepcopy__({})  # type: ignore[no-untyped-call]
        if (paged := self.paged).pager.pages_results:
            return self.clone()
        if id(paged) not in memo:
            memo[id(paged)] = self._read().untyped_storage().clone()  # type: ignore[no-untyped-call]
        return self.on(memo[id(paged)])

    def __repr__(self) -> str:  # type: ignore[override]
        return f"PagedTensor(shape={tuple(self.shape)}, dtype={self.dtype}, device='{self.device}')"


def storages_in(values: Iterable[object]) -> list[PagedStorage]:
    """Those of the paged tensors that the values are or wrap, each once."""
    parts = (part for value in values for part in _storage.parts(value))
    return list(dict.fromkeys(part.paged for part in parts if isinstance(part, PagedTensor)))


def _lend_memory(tensor: torch.Tensor, data: torch.Tensor) -> None:
    """An ordinary tensor takes the very storage of its new data, so that must be a real one."""
    if isinstance(data, PagedTensor) and not isinstance(tensor, PagedTensor):
        memory = data._exposed_as(to_save=False).untyped_storage()[:]
        vars(memory)["link"] = _Link(data.paged, to_save=False)
        with _torch.no_dispatch():
            _torch.set_data(data, data.on(memory))


@functools.cache
def paged_kind(kind: type[nn.Parameter]) -> type[PagedTensor]:
    """For a subclass of Parameter, such as a quantized one. Libraries look for its name."""

    def to(self: PagedTensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        # The subclass's own makes a new one of its kind, or quantizes in place.
        ordinary = self._ordinary(self._exposed())
        if (moved := ordinary.to(*args, **kwargs)) is not ordinary:
            return moved
        vars(self).update(vars(ordinary))
        self.data = ordinary.data
        return self

    members = {"kind": kind, "to": to, "__new__": lambda _, *args, **kwargs: kind(*args, **kwargs)}
    members["__torch_function__"] = kind.__torch_function__
    return type(kind.__name__, (PagedTensor, kind), members)


def _operands(args: Any, kwargs: dict[str, Any]) -> list[PagedTensor]:
    tensors = _operators.tensors_in([*args, *kwargs.values()])
    return [tensor for tensor in tensors if isinstance(tensor, PagedTensor)]


def _run_foreach(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """A part at a time. Its results are as many as its operands, so they are paged too."""
    pager = _operands(args, kwargs)[0].paged.pager
    results: list[torch.Tensor] = []
    for part in _operators.split_foreach(args, pager.window):
        results += page_results(pager, _run(operator, part, kwargs)) or ()
    return results if _torch.schema(operator).returns else None


def page_results(pager: Pager, result: Any) -> Any:
    def page(tensor: torch.Tensor) -> torch.Tensor:
        return PagedTensor.adopt(pager, tensor) if _storage.is_pageable(tensor) else tensor

    return _operators.map_tensors(page, result)


def _run(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    operands = _operands(args, kwargs)
    written = [t for t in _operators.written(operator, args, kwargs) if isinstance(t, PagedTensor)]
    result = _run_loaded(operator, args, kwargs, operands, written)
    for pager in {tensor.paged.pager for tensor in written}:
        pager.after_write()
    if operands and (pager := operands[0].paged.pager).pages_results and not written:
        return page_results(pager, result)
    return result


def _load(
    operands: list[PagedTensor], written: list[PagedTensor]
) -> tuple[dict[PagedStorage, Storage], dict[int, torch.Tensor]]:
    """The memory of each storage, and by id an ordinary tensor for each operand."""
    loaded: dict[PagedStorage, Storage] = {}
    real: dict[int, torch.Tensor] = {}
    for pager in dict.fromkeys(tensor.paged.pager for tensor in operands):
        own = [tensor for tensor in operands if tensor.paged.pager is pager]
        used = list(dict.fromkeys(tensor.paged for tensor in own))
        with pager.lock:  # until tensors hold the memory, another thread may send it away
            loaded.update(zip(used, pager.use(used)))
            if owned := list({tensor.paged for tensor in written}.intersection(used)):
                loaded.update(zip(owned, pager.own(owned)))
            real.update({id(tensor): tensor.on(loaded[tensor.paged]) for tensor in own})
    return loaded, real


def _run_loaded(
    operator: Any,
    args: Any,
    kwargs: dict[str, Any],
    operands: list[PagedTensor],
    written: list[PagedTensor],
) -> Any:
    loaded, real = _load(operands, written)
    holders = {paged: _storage.holders(memory) for paged, memory in loaded.items()}
    substitute = functools.partial(_operators.map_tensors, lambda t: real.get(id(t), t))
    with _operators.callers_autocast(operator, any(tensor.is_cuda for tensor in operands)):
        result = operator(*substitute(args), **{k: substitute(v) for k, v in kwargs.items()})
    for paged, memory in loaded.items():
        if _storage.holders(memory) > holders[paged]:  # a view that the schema does not declare
            paged.pager.keep(paged, memory)
    for tensor in written:
        if not _storage.is_set_to(now := real[id(tensor)], loaded[tensor.paged], tensor):
            tensor._become(PagedTensor.adopt(tensor.paged.pager, now))  # as after `resize_`
    originals = {id(real[id(tensor)]): tensor for tensor in operands}
    return _operators.map_tensors(lambda tensor: originals.get(id(tensor), tensor), result)
