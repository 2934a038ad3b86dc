"""The sizes of the workspaces that cuBLAS takes for each thread and stream, and keeps."""

import os
import re

import torch

from lightning_gpustats._report.allocator import default_workspace

_KIB = 2**10


def workspace_sizes(device: torch.device) -> list[int]:
    """That of cuBLAS first, and then that of cuBLASLt, which some versions of torch share with it."""
    backend = torch.backends.cuda
    if hasattr(backend, "cublas_workspace_size"):
        return [backend.cublas_workspace_size(), backend.cublaslt_workspace_size()]
    pairs = re.findall(r":(\d+):(\d+)", os.environ.get("CUBLAS_WORKSPACE_CONFIG", ""))
    default = default_workspace(torch.cuda.get_device_capability(device))
    lt_kib = os.environ.get("CUBLASLT_WORKSPACE_SIZE", "")
    return [
        sum(int(kib) * int(count) for kib, count in pairs) * _KIB if pairs else default,
        (int(lt_kib) if lt_kib.isdigit() else 1024) * _KIB,
    ]
