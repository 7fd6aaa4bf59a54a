"""A pretend accelerator: its tensors hold real numbers, but are as strict as a GPU's, and each wait for it is noted.

A process that has registered a device keeps it, so only a process of its own may call `plugged_in`.
"""

import contextlib

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

aten = torch.ops.aten

NAME = "pretend"
waits = []  # the operations at which a GPU would have made the host wait

_INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)
_WAITING = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}


class Remote(Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, held):
        layout = {"strides": held.stride(), "storage_offset": held.storage_offset()}
        tensor = Tensor._make_wrapper_subclass(cls, held.shape, **layout, dtype=held.dtype, device=f"{NAME}:0")
        tensor.held = held
        return tensor

    def __repr__(self):
        return f"Remote({self.held})"

    def data_ptr(self):
        return self.held.data_ptr()

    def tolist(self):
        return self.cpu().tolist()

    def numpy(self):
        raise TypeError("the host cannot read this tensor's memory")

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        return _run(function, args, kwargs or {})


class _Factories(TorchDispatchMode):
    """Sees the operations that name the device, but take no tensor from it."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        return _run(function, args, kwargs or {})


def _run(function, args, kwargs):
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
    from_device = any(isinstance(tensor, Remote) for tensor in tensors)
    to_device = kwargs["device"].type == NAME if kwargs.get("device") else from_device
    if not from_device and not to_device:
        return function(*args, **kwargs)
    operation = function.overloadpacket
    from_host = any(not isinstance(tensor, Remote) and tensor.dim() for tensor in tensors)
    if operation in (aten._to_copy, aten.copy_):
        if not to_device or not all(isinstance(tensor, Remote) for tensor in tensors):
            waits.append("copy to the device" if to_device else "copy to the host")
    elif from_device and from_host:
        raise RuntimeError(f"{function} was given tensors on two devices")
    elif _waits(function, args, kwargs):
        waits.append(operation.__name__)
    if operation in (aten.mm, aten.bmm) and not args[0].is_floating_point():
        raise RuntimeError("a GPU has no matrix product of integers")
    on_host = kwargs | {"device": torch.device("cpu")} if "device" in kwargs else kwargs
    result = function(*held(args), **held(on_host))
    if not to_device:
        return result
    return return_and_correct_aliasing(function, args, kwargs, tree_map_only(Tensor, Remote, result))


def _waits(function, args, kwargs):
    if function.overloadpacket in _INDEXING:
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    return bool(_WAITING & set(function.tags)) and kwargs.get("output_size") is None


def held(tree):
    return tree_map_only(Remote, lambda tensor: tensor.held, tree)


@contextlib.contextmanager
def plugged_in():
    _setup_privateuseone_for_python_backend(NAME)
    module = torch.get_device_module(NAME)
    module.get_amp_supported_dtype = lambda: [torch.float16]
    module.get_rng_state, module.set_rng_state = lambda device: None, lambda state, device: None  # it uses the CPU's
    torch._C._set_only_lift_cpu_tensors(True)  # or torch.tensor(device=...) would go past the dispatch mode
    with _Factories(), torch.autograd.set_multithreading_enabled(False):
        yield torch.device(NAME, 0)
