"""`baton doctor`, as two parts: its comparisons with the CPU, which may share the card, and its timings."""

import re
import subprocess

from job import Job

# A name, the error and what is allowed, the bits in other batches, and the verdict.
COMPARISON = re.compile(r"^(.+?)\s*(\d\.\de-?\d+|NaN|inf)\s+(\d\.\de-?\d+)\s+(same|differ)\s+(ok|FAILED)$", re.M)
# A name, microseconds, and perhaps a share of some ceiling.
TIMING = re.compile(r"^(.+?)\s+(\d+\.\d)(?:\s*(\d+% of .*))?$", re.M)
LIBRARY = re.compile(r"^(CPU|Driver|NVRTC|NCCL|cuBLASLt|cuda:\d+) {2,}(.+)$", re.M)
# The timings follow at least one comparison, and this one is quick.
QUICK_COMPARISON = "embed, BF16"


def doctor_command(job: Job, *flags: str) -> list[str]:
    return [job.settings.baton, "doctor", "--device", job.settings.device, *flags]


def run_doctor(job: Job, *flags: str) -> str:
    log = job.log_file(" ".join(["baton doctor", *flags]))
    with log.open("w") as file:
        status = subprocess.call(doctor_command(job, *flags), stdin=subprocess.DEVNULL, stdout=file, stderr=file)
    output = log.read_text(errors="replace")
    last_line = output.strip().rpartition("\n")[2]
    job.record.check(status == 0, f"baton doctor ended with status {status}: {last_line}")
    return output


def compare(job: Job) -> None:
    output = run_doctor(job, "--no-timings", *(["--small"] if job.settings.is_tiny else []))
    job.record.put("found", dict(LIBRARY.findall(output)))
    comparisons = COMPARISON.findall(output)
    job.record.put("comparisons", len(comparisons))
    job.record.check(bool(comparisons) or not job.settings.is_gpu, "no kernel was compared")
    # For each kind of kernel, its largest error as a share of what is allowed.
    shares: dict[str, float] = {}
    for name, error, allowed, bits, verdict in comparisons:
        job.record.check(verdict == "ok", f"{name}: an error of {error} where {allowed} is allowed; bits: {bits}")
        kind = name.split(",")[0]
        shares[kind] = max(shares.get(kind, 0.0), float(error) / float(allowed) if float(allowed) else float(error))
    job.record.put("largest_share_of_allowed_error", shares)


def time_kernels(job: Job) -> None:
    if not job.settings.is_gpu:
        job.record.put("skipped", "it needs a GPU")
        return
    output = run_doctor(job, "--small", "--only", QUICK_COMPARISON, *(["--tiny"] if job.settings.is_tiny else []))
    timings = TIMING.findall(output.partition("µs\n")[2])
    job.record.put(
        "microseconds", {name: [float(time), share] if share else float(time) for name, time, share in timings}
    )
    job.record.check(bool(timings), "no kernel was timed")
    if bandwidth := re.search(r"Copy bandwidth.*: (\d+) GB/s", output):
        job.record.put("copy_gb_s", int(bandwidth[1]))
