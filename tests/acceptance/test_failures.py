"""What the run makes of programs that hang, fail or find faults. Shell scripts stand in for them."""

import gzip
import signal
import time
from pathlib import Path

from runs import PATIENT, AcceptanceTest

GOOD = "product, BF16, 64 to 32                             1.0e-3    4.0e-3  same    ok"
BAD = "attention, 4/2 heads of 64                          2.5e-1    1.0e-2  same    FAILED"
PROFILE = """==PROF== Connected to process 1
"ID","Process ID","Kernel Name","Section Name","Metric Name","Metric Unit","Metric Value"
"0","1","project_8","Command line profiler metrics","gpu__time_duration.sum","ns","12,345"
"0","1","project_8","Command line profiler metrics","launch__registers_per_thread","register/thread","64"
"""
OUT_OF_BOUNDS = """========= Invalid __global__ write of size 4 bytes
=========     at attend+0x70
========= ERROR SUMMARY: 3 errors"""
NO_HAZARDS = "========= RACECHECK SUMMARY: 0 hazards displayed (0 errors, 0 warnings)"


def printing(text: str) -> str:
    return f"cat <<'END'\n{text}\nEND"


def is_running(pid: str) -> bool:
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except FileNotFoundError:
        return False


class Failures(AcceptanceTest):
    def hanging(self) -> Path:
        """Its child has a process group of its own, as a stage has."""
        child = "import os, time; os.setpgid(0, 0); time.sleep(600)"
        return self.program("baton", f"echo waiting\npython3 -c '{child}' &\necho $$ $! >new\nmv new pids\nwait")

    def assert_nothing_is_left(self) -> None:
        self.assertEqual([pid for pid in (self.folder / "pids").read_text().split() if is_running(pid)], [])

    def test_a_part_is_ended_at_its_limit_and_the_rest_still_run(self) -> None:
        run = self.accept(self.hanging(), "--device cpu --size tiny --parts doctor,timings --time-scale 0.03")
        self.assert_failed(run, "doctor", "passed its limit")
        self.assertTrue(run.parts["timings"]["ok"])
        self.assertIn("waiting", run.log)
        self.assert_nothing_is_left()

    def test_an_interrupted_run_ends_its_processes_and_reports(self) -> None:
        process = self.start(self.hanging(), f"--device cpu {PATIENT} --parts doctor,timings")
        while not (self.folder / "pids").exists() and process.poll() is None:
            time.sleep(0.05)
        process.send_signal(signal.SIGTERM)
        self.assert_failed(self.finish(process), "doctor", "was interrupted")
        self.assert_nothing_is_left()

    def test_a_gzipped_binary_runs_and_a_wrong_kernel_is_named(self) -> None:
        packed = self.folder / "baton.gz"
        packed.write_bytes(
            gzip.compress(self.program("baton", f"{printing(GOOD)}\n{printing(BAD)}\nexit 1").read_bytes())
        )
        run = self.accept(packed, f"{PATIENT} --parts doctor")
        self.assert_failed(run, "doctor", "attention, 4/2 heads of 64: an error of 2.5e-1")
        self.assertEqual(run.parts["doctor"]["largest_share_of_allowed_error"], {"product": 0.25, "attention": 25})

    def test_fail_fast_begins_no_further_part(self) -> None:
        run = self.accept(self.program("baton", "exit 3"), f"{PATIENT} --parts doctor,timings --fail-fast")
        self.assert_failed(run, "doctor", "status 3")
        self.assertEqual(list(run.parts), ["doctor"])

    def test_an_exception_leaves_a_traceback_with_no_folders(self) -> None:
        binary = self.program("baton", "")
        binary.write_bytes(b"no program")
        run = self.accept(binary, f"{PATIENT} --parts doctor")
        self.assert_failed(run, "doctor", "OSError")
        self.assertTrue(any(line.startswith("doctor.py:") for line in run.parts["doctor"]["tracebacks"]["the part"]))

    def test_the_sanitizers_errors_fail_the_run_and_the_profile_is_recorded(self) -> None:
        memcheck, racecheck = printing(OUT_OF_BOUNDS), printing(NO_HAZARDS)
        self.program(
            "compute-sanitizer", f'{printing(GOOD)}\nif [ "$2" = memcheck ]; then {memcheck}\nelse {racecheck}\nfi'
        )
        self.program("ncu", printing(PROFILE))
        run = self.accept(self.program("baton", ""), f"{PATIENT} --parts tools")
        self.assert_failed(run, "tools", "3 errors, such as: Invalid __global__ write")
        tools = run.parts["tools"]
        self.assertEqual(len(tools["failures"]), 1)
        self.assertEqual(tools["racecheck"]["attention"], {"cases": 1, "errors": 0})
        self.assertEqual(tools["ncu"]["attention"], {"project_8": {"ns": 12_340, "registers": 64}})

    def test_tools_that_cannot_work_are_skipped_with_the_reason(self) -> None:
        self.program("compute-sanitizer", "echo '========= Error: Device not supported'; exit 1")
        self.program("ncu", "echo '==ERROR== Failed to initialize the profiler'; exit 1")
        run = self.accept(self.program("baton", ""), f"{PATIENT} --parts tools")
        self.assert_held(run)
        self.assertIn("skipped: compute-sanitizer can't work here: Device not supported", run.printed)
        self.assertIn("skipped: ncu can't work here: Failed to initialize the profiler", run.printed)
