"""Which device and precision to use, and how much memory there is."""

import ctypes
import platform

import psutil
import torch

from moelm.errors import MoelmError, first_line, suggest

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


def choose_device(name: str | torch.device = "auto") -> torch.device:
    if name == "auto":
        name = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    try:
        (probe := torch.zeros(1, device=name)).item()
        return probe.device
    except (RuntimeError, AssertionError, ImportError) as error:  # Torch raises each of these for a missing device.
        raise MoelmError(f"device {name} cannot be used: {first_line(error)[:150]}") from error


def choose_dtype(name: str | torch.dtype, device: torch.device, *, training: bool = False) -> torch.dtype:
    """The dtype of matrix products. `auto` is a 16-bit one only where the hardware has it: emulation is far slower."""
    if isinstance(name, torch.dtype):
        return name
    if name != "auto":
        name = {"float32": "fp32", "bfloat16": "bf16", "float16": "fp16"}.get(name, name)
        if name not in DTYPES:
            raise MoelmError(f"unknown dtype {name!r}; {suggest(name, ['auto', *DTYPES])}")
        return DTYPES[name]
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    if device.type == "cpu" and training and torch.cpu.get_capabilities().get("avx512_bf16"):
        return torch.bfloat16
    return torch.float32


def memory_bytes(device: torch.device) -> int:
    """What a run may plan to use. Devices other than CUDA's are taken to share the host's memory."""
    return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else psutil.virtual_memory().total


def processor(device: torch.device) -> str:
    if device.type == "cpu":
        return f"{torch.cpu.get_capabilities().get('cpu_name') or 'CPU'}, {torch.get_num_threads()} threads"
    return torch.cuda.get_device_name(device) if device.type == "cuda" else str(device)


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def require_memory(n_bytes: float, device: torch.device, what: str) -> None:
    if n_bytes > (available := memory_bytes(device)):
        raise MoelmError(f"{what} needs {n_bytes / 2**30:,.1f} GiB, and {device} has {available / 2**30:,.1f} GiB")


def keep_freed_memory() -> None:
    """Stop glibc from giving large blocks back to the system, which would fault them in again at every step."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        for option, n_bytes in ((trim_threshold, 2**31 - 1), (mmap_threshold, 2**25)):
            ctypes.CDLL(None).mallopt(option, n_bytes)
