"""The device that PyTorch works on, and timing on it."""

import gc
import time
from collections.abc import Callable

import torch
from job import Job


def torch_device(job: Job) -> torch.device:
    """Baton's card. Only a tiny run does without it, since the CPU would take hours over the real sizes."""
    if job.settings.is_gpu and torch.cuda.is_available():
        device = torch.device(job.settings.device)
        torch.cuda.set_device(device)
        return device
    if job.settings.is_gpu and not job.settings.is_tiny:
        raise RuntimeError("PyTorch finds no GPU; install a build of it for CUDA")
    return torch.device("cpu")


def release_memory(device: torch.device) -> None:
    """Returns what PyTorch has cached to the card, for the servers."""
    if device.type == "cuda":
        gc.collect()
        torch.cuda.empty_cache()


def seconds_each(device: torch.device, work: Callable[[], object], repeats: int) -> float:
    wait = torch.cuda.synchronize if device.type == "cuda" else torch.cpu.synchronize
    wait()
    start = time.perf_counter()
    for _ in range(repeats):
        work()
    wait()
    return (time.perf_counter() - start) / repeats
