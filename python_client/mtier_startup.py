"""Runs as each Python under `mtierctl fit` starts, and waits for a sign that the process trains.

Until then it imports neither PyTorch nor mtier, which this Python may lack. It must run in
Python 3.7. MTIER_FIT holds the budget: bytes, a percentage, or "free".
"""

from __future__ import annotations

import functools
import os
import sys

TYPE_CHECKING = False  # typing is slow to import
if TYPE_CHECKING:
    from collections.abc import Callable
    from importlib.machinery import ModuleSpec
    from typing import Any

    from mtier.training.fitting._automatic import AutomaticFit

_BUDGET = os.environ.get("MTIER_FIT", "")


@functools.lru_cache(maxsize=None)  # noqa: UP033 (Python 3.7)
def _start() -> AutomaticFit:
    try:
        from mtier.training.fitting._automatic import AutomaticFit
    except Exception as error:
        raise RuntimeError(
            f"mtierctl fit cannot fit this process: {sys.executable} cannot import mtier "
            f"({error}). Install mtier's wheel in that Python, which must be 3.10 or later"
        ) from error
    return AutomaticFit(None if _BUDGET == "free" else _BUDGET)


def _try_to_start() -> bool:
    """For a process that may not train. If it does, `_start` is called again, and raises."""
    try:
        _start()
    except RuntimeError:
        return False
    return True


def _before(owner: Any, name: str, check: Callable[..., object]) -> None:
    """Passes the arguments of the next call of `owner.name` to `check`, and then steps aside."""
    original = getattr(owner, name)
    compiler = getattr(sys.modules["torch"], "compiler", None)
    is_tracing = getattr(compiler, "is_dynamo_compiling", bool)
    is_waiting = True

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        nonlocal is_waiting
        if is_tracing() or not is_waiting:
            return original(*args, **kwargs)
        check(*args[:1])
        is_waiting = False
        if getattr(owner, name) is wrapper:
            setattr(owner, name, original)
        return getattr(owner, name)(*args, **kwargs)  # which mtier may have wrapped by now

    setattr(owner, name, wrapper)


def _check_first_call(module: Any) -> None:
    """A loop with no optimizer gives no other sign before its first step."""
    learns = module.training and any(each.requires_grad for each in module.parameters())
    if learns and sys.modules["torch"].is_grad_enabled():
        _try_to_start()


def _is_too_large(module: Any, target: Any) -> bool:
    """Whether moving it to the GPU of the tensor `target` would pass the budget, or fail."""
    cuda = sys.modules["torch"].cuda
    size = 0
    for tensor in (*module.parameters(), *module.buffers()):
        if tensor.device.type == "cpu" and "Uninitialized" not in type(tensor).__name__:
            is_cast = tensor.is_floating_point() and target.is_floating_point()
            size += tensor.numel() * (target if is_cast else tensor).element_size()
    if not size:
        return False
    free, total = cuda.mem_get_info(target.device)
    most = free + cuda.memory_reserved(target.device)
    if _BUDGET != "free":
        most = min(most, total * float(_BUDGET[:-1]) / 100 if "%" in _BUDGET else int(_BUDGET))
    return bool(cuda.memory_allocated(target.device) + size > most)


def _watch_moves(torch: Any, name: str) -> None:
    original = getattr(torch.nn.Module, name)

    @functools.wraps(original)
    def move(module: Any, *args: Any, **kwargs: Any) -> Any:
        # An empty tensor, moved in the same way, shows what the arguments ask for.
        layout = {key: kwargs.pop(key) for key in ["memory_format"] if key in kwargs}
        empty = torch.empty(0, dtype=torch.uint8, device="cpu")
        target = getattr(empty, name)(*args, **kwargs)
        if target.is_cuda and _start.cache_info().currsize:
            _start().leave_cpu()
        if not (target.is_cuda and _is_too_large(module, target) and _try_to_start()):
            return original(module, *args, **kwargs, **layout)
        dtype = None if target.dtype is empty.dtype else target.dtype
        if dtype or layout:
            original(module, dtype=dtype, **layout)
        return module if _start().stream(module, target.device) else original(module, target.device)

    setattr(torch.nn.Module, name, move)


def _watch(torch: Any) -> None:
    _before(torch.optim.Optimizer, "__init__", lambda *_: _start())
    _before(torch.autograd, "backward", lambda *_: _start())
    _before(torch.nn.Module, "__call__", _check_first_call)
    _watch_moves(torch, "to")
    _watch_moves(torch, "cuda")


class _TorchFinder:
    """Finds PyTorch as the other finders do, and calls `_watch` once it has been imported."""

    def find_spec(self, name: str, *args: Any) -> ModuleSpec | None:
        if name != "torch":
            return None
        others = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (each.find_spec(name, *args) for each in others if hasattr(each, "find_spec"))
        spec = next(filter(None, specs), None)
        if spec is None or spec.origin is None:
            return spec
        loader: Any = spec.loader
        execute = loader.exec_module

        def execute_and_watch(module: Any) -> None:
            execute(module)
            if module.__name__ == "torch" and hasattr(module, "optim"):
                _watch(module)

        loader.exec_module = execute_and_watch
        return spec


if _BUDGET and "torch" in sys.modules:
    _watch(sys.modules["torch"])
elif _BUDGET:
    sys.meta_path.insert(0, _TorchFinder())
