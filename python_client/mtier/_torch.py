"""Every private name of PyTorch's that this package uses. Check this file for a new PyTorch.

It imports with PyTorch 2.0. A name that an older version or a CPU build lacks is then None. Those
on hot paths are plain aliases, so they cost no call of Python.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
import operator
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from types import CodeType, FunctionType
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn
from torch.autograd import forward_ad
from torch.optim import Optimizer
from torch.utils import _python_dispatch, _pytree

_C: Any = torch._C
_find: Callable[[str], Any] = vars(_C).get
_get = operator.attrgetter

Function = Callable[..., Any]
Context = Callable[..., AbstractContextManager[Any]]

# Storages.

#: Equal for two Python objects of one storage.
storage_key: Callable[[UntypedStorage], int] = _get("_cdata")
#: The references to the storage with that key, its Python object's included.
storage_use_count: Callable[[int], int] = _find("_storage_Use_Count")
weak_pointer: Callable[[UntypedStorage], Any] = UntypedStorage._weak_ref
free_weak_pointer: Callable[[int], None] = UntypedStorage._free_weak_ref
storage_from_weak: Callable[[int], UntypedStorage | None] = UntypedStorage._new_with_weak_ptr
#: Makes C++ raise this message when it takes the address of the storage with that key.
forbid_data_ptr: Callable[[int, str], None] = _find("_set_storage_data_ptr_access_error_msg")
#: The methods by which a storage moves into shared memory.
SHARE_METHODS = ("_share_fd_cpu_", "_share_filename_cpu_")

# Tensors.

version: Callable[[Tensor], int] = _get("_version")
#: The tensor that this one views, if any.
base: Callable[[Tensor], Tensor | None] = _get("_base")
has_storage: Callable[[Tensor], bool] = _C._has_storage
set_conj: Callable[[Tensor, bool], None] = _C._set_conj
set_neg: Callable[[Tensor, bool], None] = _C._set_neg
can_set_data: Callable[[Tensor, Tensor], bool] = torch._has_compatible_shallow_copy_type
#: Unlike `swap_tensors`, it takes tensors that have views or weak references. From PyTorch 2.2.
swap_contents: Callable[[Tensor, Tensor], None] | None = _find("_swap_tensor_impl")
make_subclass: Callable[..., Tensor] = Tensor._make_subclass
make_wrapper_subclass: Function = Tensor._make_wrapper_subclass

#: The attribute that makes an instance of a wrapper subclass count as a Parameter.
IS_PARAM = "_is_param"
#: The attribute that holds a DTensor's own shard.
LOCAL_SHARD = "_local_tensor"
local_shard: Callable[[Any], Tensor] = _get(LOCAL_SHARD)
POST_ACCUMULATE_HOOKS = "_post_accumulate_grad_hooks"
GRADIENT_HOOKS = ("_backward_hooks", POST_ACCUMULATE_HOOKS)


def set_data(tensor: Tensor, data: Tensor) -> None:
    """`tensor.data = data`, past any property of a subclass."""
    _C.TensorBase.data.__set__(tensor, data)


#: `tensor.data`, past any property of a subclass.
DATA: Any = Tensor.data
get_data: Callable[[Tensor], Tensor] = DATA.__get__


def use_count(tensor: Tensor) -> int:
    """The references that C++ has to it, or 0 if this PyTorch cannot tell."""
    return int(getattr(tensor, "_use_count", int)())


def revive(tensor: Any) -> None:
    """For a tensor from a weak reference, whose only owner may have been C++."""
    tensor._fix_weakref()


def _writer_of_versions() -> Callable[[Sequence[Tensor]], object]:
    def with_an_empty_write(tensors: Sequence[Tensor]) -> None:
        for tensor in tensors:
            if not tensor.is_inference():
                tensor.detach().as_strided((0,), (1,)).zero_()

    try:
        torch._C._increment_version(())
    except (AttributeError, RuntimeError, TypeError):  # before PyTorch 2.5
        return with_an_empty_write
    return torch._C._increment_version


#: Tells autograd that these tensors have been written.
mark_written = _writer_of_versions()


def set_version(tensor: Tensor, number: int) -> None:
    _C._autograd._unsafe_set_version_counter((tensor,), (number,))


def preserving_version(tensor: Tensor) -> AbstractContextManager[None]:
    """At its end, the tensor's version is what it was."""
    return torch.autograd.grad_mode._unsafe_preserve_version_counter(tensor)


def _is_a(value: object, module: str, name: str) -> bool:
    """`isinstance`, without importing a module that takes seconds to load."""
    return isinstance(value, getattr(sys.modules.get(f"torch.distributed.{module}"), name, ()))


def is_dtensor(value: object) -> bool:
    return _is_a(value, "tensor", "DTensor") or _is_a(value, "_tensor", "DTensor")


def is_async_collective(value: object) -> bool:
    return _is_a(value, "_functional_collectives", "AsyncCollectiveTensor")


# Dispatch.

no_subclass_functions: Context = _C.DisableTorchFunctionSubclass
no_torch_functions: Context = _C.DisableTorchFunction
no_dispatch: Context = _C._DisableTorchDispatch
#: As a class's `__torch_function__`, it turns that protocol off.
disabled_torch_function: Any = _C._disabled_torch_function_impl
#: A Ctrl-C within the Python of `torch.inference_mode` can leave the dispatcher's state wrong.
inference_mode: Context = _C._InferenceMode
if not hasattr(inference_mode, "__enter__"):  # PyTorch 2.0
    inference_mode = torch.inference_mode
#: Restores the caller's autocast, which is off within `__torch_dispatch__`.
callers_dispatch_state: Context = _find("_RestorePythonTLSSnapshot")
in_dispatch_mode: Callable[[], bool] = getattr(_python_dispatch, "is_in_torch_dispatch_mode", bool)

dispatch_mode_count: Callable[[], int] = _C._len_torch_dispatch_stack
function_mode_count: Callable[[], int] = _C._len_torch_function_stack
function_mode_at: Callable[[int], object] = _C._get_function_stack_at
pop_function_mode: Callable[[], object] = _C._pop_torch_function_stack
push_function_mode: Callable[[object], None] = _C._push_on_torch_function_stack


def is_default_device_mode(mode: object) -> bool:
    return type(mode).__module__ == "torch.utils._device"


def _readers_of_kernel_settings() -> list[Callable[[], object]]:
    names = (
        "cudnn_enabled cudnn_benchmark cudnn_deterministic mkldnn_enabled deterministic_algorithms "
        "cublas_allow_bf16_reduced_precision_reduction cublas_allow_fp16_accumulation "
        "cublas_allow_fp16_reduced_precision_reduction flash_sdp_enabled mem_efficient_sdp_enabled "
        "math_sdp_enabled cudnn_sdp_enabled math_sdp_allow_fp16_bf16_reduction sdp_priority_order"
    )
    readers = [_find(f"_get_{name}") for name in names.split()]
    if precision := _find("_get_fp32_precision_getter"):  # from PyTorch 2.9
        kinds = itertools.product(("cuda", "mkldnn"), ("matmul", "conv"))
        return [*readers, *(functools.partial(precision, *kind) for kind in kinds)]
    return [*readers, _C._get_float32_matmul_precision, _C._get_cudnn_allow_tf32]


#: Each gives a setting by which PyTorch chooses kernels, and so how results are rounded.
KERNEL_SETTINGS = _readers_of_kernel_settings()

Operator: type = torch._ops.OpOverload
schema: Callable[[Any], Any] = _get("_schema")
FOREACH_FUNCTIONS = [name for name in vars(torch) if name.startswith("_foreach_")]
FUSED_PREFIX = "_fused_"


@functools.cache
def aten(name: str) -> Any:
    """The private operator "aten::_NAME"."""
    return getattr(torch.ops.aten, f"_{name}").default


def is_dispatched(operator: Any) -> bool:
    """False for TorchScript's own operators, such as those on lists."""
    return bool(_C._dispatch_has_kernel(operator.name()))


def has_kernel(operator: Any, key: str) -> bool:
    return bool(_C._dispatch_has_kernel_for_dispatch_key(operator.name(), key))


def run_composite(operator: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Runs the kernel that is made of other operators."""
    return operator._op_dk(_C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


tree_map_only: Function = _pytree.tree_map_only


def walk_like(kind: type, known: type) -> None:
    """PyTorch walks containers by their exact types. This makes it walk a subclass too."""
    _pytree.SUPPORTED_NODES[kind] = _pytree.SUPPORTED_NODES[known]


# Autograd.

#: The number of the backward pass that this thread is in, or -1.
backward_id: Callable[[], int] = _find("_current_graph_task_id")
#: Each thread numbers the nodes of its graphs in order.
next_node_number: Callable[[], int] = getattr(_C._autograd, "_get_sequence_nr", int)
node_number: Callable[[Any], int] = operator.methodcaller("_sequence_nr")


def after_backward(callback: Callable[[], None]) -> None:
    """Runs it at the end of the current backward pass."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def has_saved_tensor_hooks() -> bool:
    """Whether the program has set such hooks, or forbids them."""
    hooks = _C._autograd
    allowed = hooks._saved_tensors_hooks_is_enabled()
    return not allowed or hooks._top_saved_tensors_default_hooks(False) is not None


def suspend_hooks_in_transforms(unpack: Function) -> None:
    """`torch.func.grad` refuses saved-tensor hooks. Those with this `unpack` will step aside."""
    hooks: Any = _C._autograd
    disable, enable = hooks._saved_tensors_hooks_disable, hooks._saved_tensors_hooks_enable
    thread = threading.local()

    @functools.wraps(disable)
    def suspend(*args: Any, **kwargs: Any) -> None:
        if (top := hooks._top_saved_tensors_default_hooks(False)) and top[1] is unpack:
            hooks._pop_saved_tensors_default_hooks()
            thread.suspended = top
        disable(*args, **kwargs)

    @functools.wraps(enable)
    def resume() -> None:
        enable()
        if top := vars(thread).pop("suspended", None):
            hooks._push_saved_tensors_default_hooks(*top)

    hooks._saved_tensors_hooks_disable, hooks._saved_tensors_hooks_enable = suspend, resume


#: Whether a transform of `torch.func` is running.
in_transform: Callable[[], bool] = _find("_are_functorch_transforms_active")


def outside_transforms() -> AbstractContextManager[Any]:
    """A tensor that is made within one may have no storage. It yields those that it leaves."""
    if not in_transform():
        return contextlib.nullcontext()
    return torch._functorch.pyfunctorch.temporarily_clear_interpreter_stack()


def within_transforms(transforms: Any, call: Function, /, *args: Any, **kwargs: Any) -> Any:
    with torch._functorch.pyfunctorch.temporarily_restore_interpreter_stack(transforms):
        return call(*args, **kwargs)


@contextlib.contextmanager
def outside_modes() -> Iterator[None]:
    """Dispatch modes, and that of the older `vmap` which `is_grads_batched` uses."""
    with _C._ExcludeDispatchKeyGuard(_old_vmap_mode()), contextlib.ExitStack() as undo:
        if dispatch_mode_count():
            undo.enter_context(_python_dispatch._disable_current_modes())
        yield


@functools.cache
def _old_vmap_mode() -> object:
    return _C.DispatchKeySet(_C._parse_dispatch_key("VmapMode"))


def in_forward_mode() -> bool:
    """Whether forward-mode differentiation is on."""
    return forward_ad._current_level >= 0


#: The class whose `apply` every custom autograd function's ends in.
CUSTOM_FUNCTION_BASE: Any = torch.autograd.Function.__base__


def in_custom_backward() -> bool:
    """Whether backward is running one of the program's own autograd functions."""
    kind = type(_C._current_autograd_node())
    built_in = getattr(_C._functions, kind.__name__, None) is kind
    return not built_in and kind.__name__ != "CompiledFunctionBackward"


# Modules and optimizers.

parameters: Callable[[nn.Module], dict[str, Any]] = _get("_parameters")
buffers: Callable[[nn.Module], dict[str, Any]] = _get("_buffers")
submodules: Callable[[nn.Module], dict[str, Any]] = _get("_modules")
unsaved_buffers: Callable[[nn.Module], set[str]] = _get("_non_persistent_buffers_set")

#: The attribute of a `state_dict()` that has each module's version.
METADATA = "_metadata"
LOAD_METHOD = "_load_from_state_dict"
SAVE_METHOD = "_save_to_state_dict"
FORWARD_PRE_HOOKS = "_forward_pre_hooks"
LOAD_HOOKS = ("_load_state_dict_pre_hooks", "_load_state_dict_post_hooks")
STEP_HOOKS = ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks")
#: The method in which PyTorch's optimizers gather the state of a group.
INIT_GROUP = "_init_group"
#: In `nn.parallel.distributed`, and in its class: what writes rank 0's tensors over everyone's.
DDP_SYNC_STATES, DDP_SYNC_BUFFERS = "_sync_module_states", "_sync_module_buffers"
#: In `distributed_c10d`: what each collective calls on its tensors.
COLLECTIVE_CHECKS = ("_check_single_tensor", "_check_tensor_list")
#: The attribute of what `torch.compile` returns that has the module.
UNCOMPILED = "_orig_mod"


def is_compiled(module: nn.Module) -> bool:
    return UNCOMPILED in submodules(module) or module._compiled_call_impl is not None


def compiled_parameters(model: nn.Module) -> set[int]:
    """The ids of those in its compiled modules, and of any others that Dynamo has met."""
    met = {id(each) for each in model.parameters() if hasattr(each, "_dynamo_static_input_type")}
    return met | {id(p) for each in filter(is_compiled, model.modules()) for p in each.parameters()}


def pre_hooks(owner: nn.Module | Optimizer) -> list[Any]:
    """The ordered dicts of hooks before its forward pass or step, its saving, and its loading."""
    if isinstance(owner, nn.Module):
        names = [FORWARD_PRE_HOOKS, "_state_dict_pre_hooks", LOAD_HOOKS[0]]
    else:
        names = [
            f"_optimizer_{call}_pre_hooks" for call in ("step", "state_dict", "load_state_dict")
        ]
    return [getattr(owner, name) for name in names if hasattr(owner, name)]


def note_stepped(optimizer: Any) -> None:
    """Tells its schedulers, which would otherwise warn."""
    optimizer._opt_called = True


def allow_foreach(kind: type) -> None:
    """Optimizers and clipping choose their kernels by a tensor's exact class."""
    for module in ("torch.optim.optimizer", "torch.utils._foreach_utils"):
        getattr(sys.modules[module], "_foreach_supported_types", []).append(kind)


def cell_within_hooks(step: Any) -> Any:
    """The cell from which PyTorch's wrapper of an optimizer's `step` takes the bare function."""
    return step.__closure__[step.__code__.co_freevars.index("func")]


def is_sharded(module: nn.Module) -> bool:
    """Whether FSDP, of either version, gathers and frees its weights."""
    is_first_version = _is_a(module, "fsdp", "FullyShardedDataParallel")
    return is_first_version or hasattr(type(module), "_get_fsdp_state")


def fsdp_flat_shards(module: Any) -> list[Tensor]:
    """The second view that FSDP2 keeps of each shard. This first frees any gathered weights."""
    if not hasattr(module, "_get_fsdp_state"):
        return []
    module.reshard()
    state = module._get_fsdp_state()
    groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
    return [each._sharded_param_data for group in groups if group for each in group.fsdp_params]


# CUDA.

has_context: Callable[[int], bool] = _find("_cuda_hasPrimaryContext")
#: The cudaStream_t of a GPU's current stream.
current_raw_stream: Callable[[int], int] = _find("_cuda_getCurrentRawStream")
#: Calls a function when PyTorch starts CUDA, or now if it has.
when_cuda_starts: Callable[[Callable[[], object]], None] = torch.cuda._lazy_call
#: The module from which Inductor captures CUDA graphs.
INDUCTOR_GRAPHS = "torch._inductor.cudagraph_trees"

# Functions that `wrap_builtins` takes.
SYNCHRONIZE = ("_cuda_synchronize", "_accelerator_synchronizeDevice")
CHANGE_ALLOCATOR = "_cuda_changeCurrentAllocator"
SET_CUDNN_BENCHMARK = "_set_cudnn_benchmark"
READ_STATISTICS = ("_cuda_memoryStats", "_accelerator_getDeviceStats")
RESET_PEAKS = ("_cuda_resetPeakMemoryStats", "_accelerator_resetPeakStats")
MEMORY_STATISTICS = (
    *READ_STATISTICS,
    *RESET_PEAKS,
    *("_cuda_resetAccumulatedMemoryStats", "_accelerator_resetAccumulatedStats"),
    *("_cuda_memorySnapshot", "_cuda_getMemoryFraction"),
)
#: These two take a GPU's number, and are as they were before any `wrap_builtins`.
memory_statistics: Callable[[int], dict[str, Any]] = _find(READ_STATISTICS[0])
reset_peaks: Callable[[int], None] = _find(RESET_PEAKS[0])
set_cudnn_benchmark: Callable[[bool], None] = _find(SET_CUDNN_BENCHMARK)


def wrap_builtins(wrap: Callable[[Function], Function], *names: str) -> None:
    """Replaces those of these native functions that this PyTorch has."""
    for name in names:
        if hasattr(_C, name):
            setattr(_C, name, wrap(getattr(_C, name)))


def in_bad_fork() -> bool:
    """Whether this process was forked after its parent first used CUDA."""
    return bool(torch.cuda._is_in_bad_fork())


def init_allocator(allocator: Any, allocate: int, release: int, record_stream: int) -> None:
    """Sets up a CUDAPluggableAllocator from the addresses of its functions."""
    allocator._allocator = _C._cuda_customAllocator(allocate, release)
    allocator._allocator.set_record_stream_fn(record_stream)


# Dynamo.

_frames: Any = getattr(_find("_dynamo"), "eval_frame", None)
#: True within a compiled function, where it runs uncompiled between two graphs.
dynamo_callback: Callable[[], object] = getattr(_frames, "get_eval_frame_callback", bool)


def allow_tracing(function: Any) -> None:
    """Makes `forbid_tracing` leave it traceable."""
    function._torchdynamo_disable = False


def forbid_tracing(function: FunctionType) -> None:
    """Like `torch.compiler.disable`, but it neither imports Dynamo nor wraps the function."""
    vars(function).setdefault("_torchdynamo_disable", True)
    if torch.__version__.startswith("2.0."):
        # That version traces into a disabled function. It can be told to trace another in its
        # place, and breaks the graph at one from the standard library.
        vars(function)["_torchdynamo_inline"] = inspect.unwrap
    _skip_frames(function.__code__)


def assume_constant(function: Any) -> None:
    """Like `torch.compiler.assume_constant_result`, but it does not import Dynamo."""
    function._dynamo_marked_constant = True


def forget_compiled_code() -> None:
    if dynamo := sys.modules.get("torch._dynamo"):
        dynamo.reset_code_caches()


def compile_callees(function: Any) -> None:
    """Dynamo does not start a graph in it, but still may in the functions that it calls."""
    _skip_frames(function.__code__, callees=False)


def _skip_frames(code: CodeType, *, callees: bool = True) -> None:
    if hasattr(_frames, "set_code_exec_strategy"):
        skip = _frames._FrameAction.SKIP
        below = skip if callees else _frames._FrameAction.DEFAULT
        _frames.set_code_exec_strategy(code, _frames._FrameExecStrategy(skip, below))
    elif hasattr(_frames, "skip_code"):  # before PyTorch 2.7
        _frames.skip_code(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            _skip_frames(constant)
