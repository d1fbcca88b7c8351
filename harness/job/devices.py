"""The CPU, or the one GPU that a trainer has been given, set up so that results repeat."""

import os

import torch

from harness.errors import Refused

CPU = torch.device("cpu")


def prepare(gpus: int) -> torch.device:
    if not gpus:
        return CPU
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"  # cuBLAS repeats itself only with a fixed workspace.
    if not torch.cuda.is_available():
        raise Refused(
            f"budget.gpus=1, and torch {torch.__version__} finds no GPU that it can use. "
            "`python -m harness doctor` checks the driver and Docker."
        )
    torch.use_deterministic_algorithms(True)
    torch._C._set_deterministic_fill_uninitialized_memory(False)  # That would double the kernels.
    torch.backends.cudnn.benchmark = False
    return torch.device("cuda", 0)


def seed(device: torch.device, value: int) -> None:
    torch.default_generator.manual_seed(value)
    if device.type == "cuda":
        torch.cuda.manual_seed(value)


def gpu_use() -> dict[str, int]:
    """Returns the most GPU memory that has been in use, with the driver's share and other programs'."""
    free, total = torch.cuda.mem_get_info()
    given_back = torch.cuda.max_memory_reserved() - torch.cuda.memory_reserved()
    return {"gpu_bytes": total - free + given_back, "gpu_total_bytes": total}
