"""Keeping activations in a file until backward needs them."""

import contextlib
import tempfile
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from loftnn.accelerator import is_gpu
from loftnn.worker_utils import free_memory

_KEPT_BYTES = 32 << 20


@contextlib.contextmanager
def spilling(device: torch.device, weights: dict[str, Tensor]) -> Iterator[None]:
    """Keeps most of what autograd saves in a file, so that a run needs little memory."""
    room = free_memory(device) // 4 if is_gpu(device) else _KEPT_BYTES
    pools = {x.untyped_storage().data_ptr() for x in weights.values() if not x.is_sparse}

    def pack(tensor: Tensor) -> Any:
        nonlocal room
        with torch._C.DisableTorchFunction():
            if tensor.layout != torch.strided or tensor.untyped_storage().data_ptr() in pools:
                return tensor.detach()
            if (room := room - tensor.nbytes) > 0 or tensor.nbytes < 4096:
                return tensor.detach()
            start = file.seek(0, 2)
            file.write(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
            return start, torch.empty_like(tensor, device="meta"), tensor.device

    def unpack(saved: Any) -> Tensor:
        if isinstance(saved, Tensor):
            return saved
        start, form, where = saved
        with torch._C.DisableTorchFunction():
            data = torch.empty(form.nbytes, dtype=torch.uint8, device="cpu")
            file.seek(start)
            file.readinto(data.numpy().data)
            return torch.empty_like(form, device=where).copy_(
                data.view(form.dtype).view(form.shape)
            )

    with tempfile.TemporaryFile() as file, torch.autograd.graph.saved_tensors_hooks(pack, unpack):
        yield
