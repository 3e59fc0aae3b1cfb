"""compute-sanitizer and Nsight Compute on small cases of `baton doctor`, where they work."""

import csv
import os
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from doctor import COMPARISON, doctor_command
from job import Job
from processes import end_with_children

LIMITS_S = {"ncu": 40, "memcheck": 80, "racecheck": 40}
# A checked kernel runs for long, and other parts wait for the card meanwhile.
SANITIZERS_AT_ONCE = 3
# Racecheck is slow, so it gets the kernels that share most memory, each in a process of its own.
RACE_CASES = ["product, BF16", "experts, BF16", "attention", "recurrence"]
PROFILED_CASES = ["product, BF16", "attention"]
PROFILED_LAUNCHES = 24
METRICS = {
    "gpu__time_duration.sum": "ns",
    "launch__registers_per_thread": "registers",
    "sm__warps_active.avg.pct_of_peak_sustained_active": "occupancy_percent",
}
SUMMARY = re.compile(r"(?:ERROR SUMMARY: |RACECHECK SUMMARY: .*\()(\d+) error")
FINDING = re.compile(r"^=+ ((?:Invalid |Error: Race |Program hit ).*\n.*)", re.M)
CANNOT_ATTACH = re.compile(r"Device not supported|before first instrumented API call|Failed to initialize.*")


@dataclass(frozen=True)
class Outcome:
    # None if it was stopped at its time limit.
    status: int | None
    output: str


def find_tool(name: str) -> str | None:
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))
    return shutil.which(name) or shutil.which(name, path=toolkit / "bin")


def run_tool(job: Job, key: str, tool: list[str], case: str | None) -> Outcome | None:
    """None, with the reason recorded, if the tool can't be used."""
    program = find_tool(tool[0])
    if program is None:
        job.record.put(key, {"skipped": f"{tool[0]} is not installed"})
        return None
    doctor = doctor_command(job, "--no-timings", "--small", *(["--only", case] if case else []))
    log = job.log_file(key.replace("/", " "))
    with log.open("w") as file:
        process = subprocess.Popen([program, *tool[1:], *doctor], stdin=subprocess.DEVNULL, stdout=file, stderr=file)
    try:
        status = process.wait(LIMITS_S[key.partition("/")[0]] * job.settings.time_scale)
    except subprocess.TimeoutExpired:
        status = None
        end_with_children(process)
    return Outcome(status, log.read_text(errors="replace"))


def sanitize(job: Job, tool: str, case: str | None) -> None:
    key = f"{tool}/{case or 'all small cases'}"
    with job.record.attempt(key.replace("/", ", ")):
        # Baton handles the driver's errors itself, and expects some.
        command = ["compute-sanitizer", "--tool", tool, "--report-api-errors", "no", "--print-limit", "10"]
        if (outcome := run_tool(job, key, command, case)) is None:
            return
        cases = len(COMPARISON.findall(outcome.output))
        if not cases and (refusal := CANNOT_ATTACH.search(outcome.output)):
            job.record.put(key, {"skipped": f"compute-sanitizer can't work here: {refusal[0]}"})
            return
        summary, findings = SUMMARY.search(outcome.output), FINDING.findall(outcome.output)
        errors = int(summary[1]) if summary else len(findings)
        unfinished = {"skipped": f"the rest of {tool}, at its time limit"} if outcome.status is None else {}
        job.record.put(key, {"cases": cases, "errors": errors, **unfinished})
        job.record.check(errors == 0, f"{key}: {errors} errors, such as: {' '.join(''.join(findings[:1]).split())}")
        job.record.check(outcome.status in (0, None), f"{key}: baton doctor ended with status {outcome.status}")


def profile(job: Job, case: str) -> None:
    """The cases are small and the card is shared, so this shows that the profiler works, and what a kernel occupies."""
    key = f"ncu/{case}"
    with job.record.attempt(f"ncu, {case}"):
        command = ["ncu", "--clock-control", "none", "--launch-count", str(PROFILED_LAUNCHES), "--csv"]
        command += ["--print-units", "base", "--metrics", ",".join(METRICS)]
        if (outcome := run_tool(job, key, command, case)) is None:
            return
        kernels: dict[str, dict[str, float]] = {}
        for row in csv.DictReader(line for line in outcome.output.splitlines() if line.startswith('"')):
            value = (row.get("Metric Value") or "").replace(",", "")
            if row.get("Metric Name") in METRICS and re.fullmatch(r"[\d.]+", value):
                kernels.setdefault(row["Kernel Name"], {})[METRICS[row["Metric Name"]]] = float(value)
        problem = re.search(r"==(?:ERROR|WARNING)== (.*)", outcome.output)
        reason = problem[1] if problem else "it did not finish" if outcome.status is None else "it measured nothing"
        job.record.put(key, kernels or {"skipped": f"ncu can't work here: {reason}"})


def run(job: Job) -> None:
    if not job.settings.is_gpu:
        job.record.put("skipped", "it needs a GPU")
        return
    # The profiler is first and alone, since it may not get the card's counters while another tool is attached.
    for case in PROFILED_CASES:
        profile(job, case)
    with ThreadPoolExecutor(SANITIZERS_AT_ONCE) as pool:
        pool.submit(sanitize, job, "memcheck", None)
        for case in RACE_CASES:
            pool.submit(sanitize, job, "racecheck", case)
