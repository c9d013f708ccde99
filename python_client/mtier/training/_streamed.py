"""A tensor that has a shape and a device, and whose elements come when an operation needs them.

Its views are of the same kind. So what autograd saves of a weight holds no memory, and backward and
recomputation load it again with no hooks.
"""

from __future__ import annotations

from typing import Any, NoReturn

import torch
from torch.utils import _pytree

from mtier import _cuda
from mtier.errors import MTierInvalidArgumentError
from mtier.training import _storage
from mtier.training._streamer import Streamer

# Those that never copy.
_VIEWS = {
    f"aten::{name}"
    for name in (
        *("alias", "as_strided", "detach", "diagonal", "expand", "permute", "select", "slice"),
        *("split", "split_with_sizes", "squeeze", "t", "transpose", "unbind", "unsqueeze", "view"),
    )
}


class StreamedTensor(torch.Tensor):
    streamer: Streamer
    number: int
    #: On the meta device: where its elements lie in the weight's storage.
    outline: torch.Tensor

    @staticmethod
    def over(
        streamer: Streamer, number: int, outline: torch.Tensor | None = None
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
        made.streamer, made.number, made.outline = streamer, number, outline
        return made

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, function: Any, _: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function._schema.name in _VIEWS and isinstance(args[0], cls):
            return args[0]._viewed(function(args[0].outline, *args[1:], **kwargs))
        written = _written(function, args, kwargs)
        leaves, structure = _pytree.tree_flatten((args, kwargs))
        storages = _load([leaf for leaf in leaves if isinstance(leaf, cls)])
        real = {
            id(leaf): leaf._over(storages[leaf.streamer, leaf.number])
            for leaf in leaves
            if isinstance(leaf, cls)
        }
        args, kwargs = _pytree.tree_unflatten([real.get(id(x), x) for x in leaves], structure)
        result = function(*args, **kwargs)
        for tensor in written:
            tensor.streamer.store(tensor.number, storages[tensor.streamer, tensor.number])
        return next((tensor for tensor in written if real[id(tensor)] is result), result)

    def fetch(self, device: torch.device | None = None) -> torch.Tensor:
        """A copy, as an ordinary tensor."""
        whole = self.streamer.remote(self.number).prefetch(device=device, reuse=True)
        return self._over(whole.untyped_storage())

    def data_ptr(self) -> NoReturn:
        raise MTierInvalidArgumentError(
            "this weight is streamed by offload_weights, so it has no address for a custom kernel. "
            "Name its module in exclude=, or give the kernel weight.clone()"
        )

    def tolist(self) -> Any:
        return self.fetch(_cuda.CPU).tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self.fetch().numpy(force=force)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain().__reduce_ex__(protocol)  # type: ignore[no-untyped-call]

    def __deepcopy__(self, memo: dict[int, object]) -> torch.Tensor:
        return self._plain()

    def __repr__(self, *, tensor_contents: object = None) -> str:
        return (
            f"StreamedTensor(shape={tuple(self.shape)}, dtype={self.dtype}, device='{self.device}')"
        )

    def _plain(self) -> torch.Tensor:
        copy = self.fetch()
        is_parameter = isinstance(self, torch.nn.Parameter)
        return torch.nn.Parameter(copy, self.requires_grad) if is_parameter else copy

    def _over(self, storage: _storage.Storage) -> torch.Tensor:
        return _storage.view(
            storage, self.dtype, int(self.storage_offset()), self.shape, self.stride()
        )

    def _viewed(self, outlines: Any) -> Any:
        # A view shares its base's version counter, which an inference tensor lacks.
        with torch.inference_mode(self.is_inference()):
            if isinstance(outlines, torch.Tensor):
                return self.over(self.streamer, self.number, outlines)
            return [self.over(self.streamer, self.number, outline) for outline in outlines]


def _written(function: Any, args: Any, kwargs: dict[str, Any]) -> list[StreamedTensor]:
    if not function._schema.is_mutable:
        return []
    given = [
        args[place] if place < len(args) else kwargs.get(argument.name)
        for place, argument in enumerate(function._schema.arguments)
        if argument.alias_info is not None and argument.alias_info.is_write
    ]
    written = [x for x in _pytree.tree_flatten(given)[0] if isinstance(x, StreamedTensor)]
    for tensor in written:
        tensor.streamer.check_writable()
    if written and torch.Tag.inplace_view in function.tags:
        raise MTierInvalidArgumentError(
            f"{function} would reshape a streamed weight in place. Do that before offload_weights"
        )
    return written


def _load(tensors: list[StreamedTensor]) -> dict[tuple[Streamer, int], _storage.Storage]:
    storages = {}
    for streamer in dict.fromkeys(tensor.streamer for tensor in tensors):
        numbers = list(dict.fromkeys(t.number for t in tensors if t.streamer is streamer))
        storages.update(zip(((streamer, n) for n in numbers), streamer.use(numbers)))
    return storages
