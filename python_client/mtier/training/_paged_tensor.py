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
from mtier.training import _mapped_memory, _operators, _storage
from mtier.training._pager import Cast, PagedStorage, Pager
from mtier.training._storage import Storage, View

_NO_ADDRESS = (
    "mtier keeps this tensor in a bank, so a C++ extension cannot take its address. Give the "
    "extension its clone(). Or give OffloadOptimizer per_parameter=True, or name the weight's "
    "module in exclude= of offload_weights"
)


@dataclasses.dataclass
class _Backing:
    """Kept on a paged tensor's own empty storage, since programs copy a tensor's attributes."""

    paged: PagedStorage
    #: Whether the tensor comes from a `state_dict()`.
    for_saving: bool
    #: Keeps an address that was given out valid.
    alias: Storage | None = None


class PagedTensor(torch.Tensor):
    #: For a parameter, the class that it has when it is an ordinary tensor.
    kind: type[nn.Parameter] = nn.Parameter

    @classmethod
    def over(
        cls, paged: PagedStorage, like: torch.Tensor, *, for_saving: bool = False
    ) -> PagedTensor:
        """A view of `paged`, whose elements lie in it as those of `like` lie in their storage."""
        view = View.of(like)
        made: PagedTensor = _torch.make_wrapper_subclass(
            cls, view.shape, view.strides, view.offset, dtype=view.dtype, device=paged.device
        )
        _operators.before_setting_data(_lend_memory)
        empty = torch.Tensor.untyped_storage(made)
        _torch.forbid_data_ptr(_torch.storage_key(empty), _NO_ADDRESS)
        vars(empty)["backing"] = _Backing(paged, for_saving)
        view.set_bits(made)
        return made

    @staticmethod
    def adopt(pager: Pager, tensor: torch.Tensor) -> PagedTensor:
        """A view of an ordinary tensor, whose memory leaves once no ordinary tensor views it."""
        return PagedTensor.over(pager.adopt(tensor.untyped_storage()), tensor)

    @property
    def paged(self) -> PagedStorage:
        return self._backing.paged

    @property
    def _backing(self) -> _Backing:
        backing: _Backing = vars(torch.Tensor.untyped_storage(self))["backing"]
        return backing

    def on(self, memory: Storage) -> torch.Tensor:
        """The ordinary tensor that this is, if `memory` has its storage's bytes."""
        with _torch.inference_mode(self.is_inference()):
            return View.of(self).on(memory)

    def for_state_dict(self) -> PagedTensor:
        return PagedTensor.over(self.paged, self, for_saving=True)

    def mtier_source(self) -> torch.Tensor:
        """For `offload` and `publish`, which may hold a whole model at once."""
        return self._exposed(for_saving=True)

    __torch_function__ = _torch.disabled_torch_function

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operator: Any, _: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if _operators.always_views(operator):
            return args[0]._view(operator, args[1:], kwargs)
        if _operators.may_view(operator):  # inference mode hands these over whole
            with _torch.callers_dispatch_state():
                return _torch.run_composite(operator, *args, **kwargs)
        if operator is _torch.aten("to_copy"):
            return args[0]._copy(kwargs)
        if _operators.is_foreach(operator):
            return _run_foreach(operator, args, kwargs)
        return _run(operator, args, kwargs)

    def _on_meta(self) -> torch.Tensor:
        return self.on(Storage(self.paged.size, device="meta"))  # type: ignore[no-untyped-call]

    def _view(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        on_meta = self._on_meta()
        # A view shares its base's version counter, which an inference tensor lacks.
        with _torch.inference_mode(self.is_inference()):
            over = functools.partial(PagedTensor.over, self.paged, for_saving=self._is_for_saving())
            return _operators.map_tensors(over, operator(on_meta, *args, **kwargs))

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
        # Savers copy every tensor to the CPU and hold all the copies, so those go in files.
        if self._is_for_saving() and self.is_cuda and options.get("device") == _cuda.CPU:
            like = _torch.aten("to_copy")(self._on_meta(), **{**options, "device": "meta"})
            if like.nbytes:
                view = View.of(like)
                values = self.on(source.get()) if source.is_mapped() else self._read()
                file = _mapped_memory.in_file(like.nbytes, lambda new: view.on(new).copy_(values))
                return view.on(file)
        copy: torch.Tensor = _run(_torch.aten("to_copy"), [self], options)
        return copy

    @property
    def data(self) -> torch.Tensor:
        with _torch.inference_mode(self.is_inference()):
            return PagedTensor.over(self.paged, self, for_saving=self._is_for_saving())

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
            alias = PagedTensor.over(other.paged, other, for_saving=self._backing.for_saving)
            _torch.set_data(self, alias)

    def _exposed(self, *, for_saving: bool | None = None) -> torch.Tensor:
        """An ordinary tensor for the program to keep, and perhaps to write."""
        saving = self._is_for_saving() if for_saving is None else for_saving
        with self.paged.pager.lock:
            return self.on(self.paged.pager.expose(self.paged, for_saving=saving))

    def _is_for_saving(self) -> bool:
        return self._backing.for_saving and not isinstance(self, nn.Parameter)

    def _addressed(self) -> torch.Tensor:
        """For a program that takes its address, after which it can never leave memory."""
        tensor = self._exposed(for_saving=False)
        _storage.note_address_taken(tensor.untyped_storage())
        self.paged.pager.warn_of_address()
        return tensor

    @property
    def __cuda_array_interface__(self) -> Any:
        if not self.is_cuda:
            raise AttributeError("a CPU tensor has no __cuda_array_interface__")
        return self._addressed().__cuda_array_interface__

    def untyped_storage(self) -> Storage:
        _holder = self._exposed() if self._is_for_saving() else self._addressed()
        self._backing.alias = alias = self.paged.alias()
        return alias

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
        return self._exposed(for_saving=False).__dlpack__(*args, **kwargs)

    def _read(self) -> torch.Tensor:
        return self.on(*self.paged.pager.use([self.paged]))

    def tolist(self) -> Any:
        return self._read().tolist()

    def _ordinary(self, data: torch.Tensor) -> torch.Tensor:
        """`data`, with the class that this would have with memory, and with its attributes."""
        kind = self.kind if isinstance(self, nn.Parameter) else torch.Tensor
        made: torch.Tensor = _torch.make_subclass(kind, data, self.requires_grad)
        vars(made).update(vars(self))
        vars(made).pop(_torch.IS_PARAM, None)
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


_torch.allow_foreach(PagedTensor)


def storages_in(values: Iterable[object]) -> list[PagedStorage]:
    """The storages of the paged tensors that the values are or wrap, each once."""
    parts = (part for value in values for part in _storage.parts(value))
    return list(dict.fromkeys(part.paged for part in parts if isinstance(part, PagedTensor)))


def _lend_memory(tensor: torch.Tensor, data: torch.Tensor) -> None:
    """`tensor.data = data` gives an ordinary tensor the storage of `data`, so that must be real."""
    if isinstance(data, PagedTensor) and not isinstance(tensor, PagedTensor):
        memory = data._exposed(for_saving=False).untyped_storage()[:]
        vars(memory)["backing"] = _Backing(data.paged, for_saving=False)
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


def _paged_in(values: Iterable[object]) -> list[PagedTensor]:
    return [tensor for tensor in _operators.tensors_in(values) if isinstance(tensor, PagedTensor)]


def _run_foreach(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Runs a part of the lists at a time. The results are as large, so they are paged too."""
    pager = _paged_in([*args, *kwargs.values()])[0].paged.pager
    results: list[torch.Tensor] = []
    for part in _operators.split_foreach(args, pager.foreach_bytes()):
        results += page_results(pager, _run(operator, part, kwargs)) or ()
    return results if _torch.schema(operator).returns else None


def page_results(pager: Pager, result: Any) -> Any:
    def page(tensor: torch.Tensor) -> torch.Tensor:
        return PagedTensor.adopt(pager, tensor) if _storage.is_pageable(tensor) else tensor

    return _operators.map_tensors(page, result)


def _run(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    operands = _paged_in([*args, *kwargs.values()])
    written = _paged_in(_operators.written(operator, args, kwargs))
    result = _run_loaded(operator, args, kwargs, operands, written)
    for pager in {tensor.paged.pager for tensor in written}:
        pager.after_write()
    if operands and (pager := operands[0].paged.pager).pages_results and not written:
        return page_results(pager, result)
    return result


def _run_loaded(
    operator: Any,
    args: Any,
    kwargs: dict[str, Any],
    operands: list[PagedTensor],
    written: list[PagedTensor],
) -> Any:
    """A function of its own, so that its ordinary tensors are gone when storages are sent away."""
    loaded: dict[PagedStorage, Storage] = {}
    real: dict[int, torch.Tensor] = {}  # by the id of the operand
    for pager in dict.fromkeys(tensor.paged.pager for tensor in operands):
        own = [tensor for tensor in operands if tensor.paged.pager is pager]
        used = list(dict.fromkeys(tensor.paged for tensor in own))
        with pager.lock:  # until tensors hold the memory, another thread may send it away
            loaded.update(zip(used, pager.use(used)))
            if changed := list({tensor.paged for tensor in written}.intersection(used)):
                loaded.update(zip(changed, pager.load_for_writing(changed)))
            real.update({id(tensor): tensor.on(loaded[tensor.paged]) for tensor in own})
    holders = {paged: _storage.holders(memory) for paged, memory in loaded.items()}
    substitute = functools.partial(_operators.map_tensors, lambda t: real.get(id(t), t))
    with _operators.callers_autocast(operator, any(tensor.is_cuda for tensor in operands)):
        result = operator(*substitute(args), **{k: substitute(v) for k, v in kwargs.items()})
    for paged, memory in loaded.items():
        if _storage.holders(memory) > holders[paged]:  # a view that the schema does not declare
            paged.pager.set_memory(paged, memory)
    for tensor in written:
        now = real[id(tensor)]
        # As after `resize_`.
        if now.untyped_storage() is not loaded[tensor.paged] or View.of(now) != View.of(tensor):
            tensor._become(PagedTensor.adopt(tensor.paged.pager, now))
    originals = {id(real[id(tensor)]): tensor for tensor in operands}
    return _operators.map_tensors(lambda tensor: originals.get(id(tensor), tensor), result)
