"""What the card can do at best: its copy bandwidth, and its rate for a large BF16 product, on random data."""

import math
import time
from dataclasses import dataclass

import torch
from card import release_memory, seconds_each, torch_device
from job import Job

BURSTS = 5
BURST_LENGTH = 10
REST_S = 0.1
SUSTAINED_S = 1.0


@dataclass(frozen=True)
class Ceilings:
    bytes_per_second: float
    flops: float


def copy_rate(device: torch.device, size: int) -> float:
    """Counts the bytes read and those written."""
    source = torch.randn(size // 4, device=device)
    target = source.clone()
    return 2 * size / min(seconds_each(device, lambda: target.copy_(source), BURST_LENGTH) for _ in range(BURSTS))


def product_rates(device: torch.device, side: int) -> tuple[float, float]:
    """In a short burst, and sustained, when the card's power limit has lowered its clock."""
    left, right, product = (torch.randn(side, side, device=device, dtype=torch.bfloat16) for _ in range(3))

    def multiply() -> None:
        torch.matmul(left, right.T, out=product)

    best = math.inf
    multiply()
    for _ in range(BURSTS):
        time.sleep(REST_S)
        best = min(best, seconds_each(device, multiply, BURST_LENGTH))
    sustained = seconds_each(device, multiply, math.ceil(SUSTAINED_S / best))
    return 2 * side**3 / best, 2 * side**3 / sustained


def measure_ceilings(job: Job) -> Ceilings:
    device = torch_device(job)
    bandwidth = copy_rate(device, job.size.copy_bytes)
    burst, sustained = product_rates(device, job.size.product_side)
    release_memory(device)
    figures = {"copy_gb_s": bandwidth / 1e9, "burst_tflop_s": burst / 1e12, "sustained_tflop_s": sustained / 1e12}
    job.record.put("ceilings", {"device": device.type, **figures})
    return Ceilings(bandwidth, burst)
