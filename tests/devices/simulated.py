"""A second device, "sim", for machines with no GPU.

Its numbers are the CPU's, but like CUDA it refuses to mix its tensors with the CPU's or with numpy.
Importing this patches torch for good, so only a process of its own may do so.
"""

import torch
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("sim")
DEVICE, CPU = torch.device("sim", 0), torch.device("cpu")
INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}  # these take indexes from the CPU too


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, held):
        layout = {}
        if held.layout == torch.strided:
            layout = {"strides": held.stride(), "storage_offset": held.storage_offset()}
        tensor = torch.Tensor._make_wrapper_subclass(
            cls, held.shape, dtype=held.dtype, device=DEVICE, **layout
        )
        tensor.held = held
        return tensor

    def __repr__(self):
        return f"sim({self.held})"

    def tolist(self):
        return self.held.tolist()

    def __deepcopy__(self, memo):
        twin = OnDevice(self.held.clone()).requires_grad_(self.requires_grad)
        twin._is_param = getattr(self, "_is_param", False)
        return twin

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), operation._schema.name.split("::")[1]
        refuse_mixing(name, args, kwargs)
        leaving = kwargs.get("device") == CPU or (name == "copy_" and not isinstance(args[0], OnDevice))
        if "device" in kwargs:
            kwargs["device"] = CPU
        result = operation(*tree_map(unwrapped, args), **tree_map(unwrapped, kwargs))
        if leaving:
            return result
        given = {id(each.held): each for each in tree_leaves((args, kwargs)) if isinstance(each, OnDevice)}

        def wrapped(value):
            if not isinstance(value, torch.Tensor):
                return value
            if not (operation._schema.is_mutable and id(value) in given):
                return OnDevice(value)
            changed = given[id(value)]
            if changed.shape != value.shape:
                with torch._C._DisableTorchDispatch():
                    changed.data = OnDevice(value)
            return changed

        return tree_map(wrapped, result)


def unwrapped(value):
    return value.held if isinstance(value, OnDevice) else value


def refuse_mixing(name, args, kwargs):
    if kwargs.get("generator") is not None:
        raise RuntimeError(f"{name} got a CPU generator for a tensor on the device")
    checked = [args[0], *args[2:3]] if name in INDEXING else tree_leaves((args, kwargs))
    for value in checked:
        if name != "copy_" and type(value) in (torch.Tensor, torch.nn.Parameter) and value.dim():
            raise RuntimeError(f"Expected all tensors to be on the same device, in {name}")


def made_on_cpu(factory):
    return lambda *sizes, dtype=None, **ignored: OnDevice(factory(*sizes, dtype=dtype))


LIBRARY = torch.library.Library("aten", "IMPL")
LIBRARY.impl("empty.memory_format", made_on_cpu(torch.empty), "PrivateUse1")
LIBRARY.impl("empty_strided", made_on_cpu(torch.empty_strided), "PrivateUse1")
for overload in ("arange", "arange.start", "arange.start_step"):
    LIBRARY.impl(overload, made_on_cpu(torch.arange), "PrivateUse1")

# These do not go through the dispatcher.
new_tensor, new_sparse = torch.tensor, torch.sparse_coo_tensor


def sparse_tensor(indices, values, size, **options):
    made = new_sparse(unwrapped(indices), unwrapped(values), size, **options)
    return OnDevice(made) if isinstance(values, OnDevice) else made


torch.tensor = lambda data, device=None, **options: new_tensor(data, **options).to(device or CPU)
torch.Tensor.new_tensor = lambda self, data: new_tensor(data, dtype=self.dtype).to(self.device)
torch.sparse_coo_tensor = sparse_tensor
torch.inference_mode = torch.no_grad
torch.autograd.set_multithreading_enabled(False)
torch.__future__.set_overwrite_module_params_on_conversion(True)
