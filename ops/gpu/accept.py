"""Checks Baton on a GPU, and times it there, with random checkpoints of real shapes.

    python ops/gpu/accept.py --baton BIN --out DIR
    python ops/gpu/accept.py --baton BIN --out DIR --device cpu --size tiny     # a rehearsal with no card

It needs only the binary, this folder, PyTorch and transformers. The real size needs a card of 80 GB, and 62 GB in a
work folder. It writes DIR/report.json and DIR/log.txt after each part, and exits with 0 if every check held. A missed
speed target is reported, but fails no check.
"""

import argparse
import contextlib
import datetime
import gzip
import hashlib
import importlib.metadata
import os
import platform
import re
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from job import Settings
from record import tidy, write_atomically
from rows import ROWS
from runner import Part, run_parts
from shapes import SIZES, VARIANTS
from summary import add_baseline, compact_json, table

HERE = Path(__file__).resolve().parent
CUT = tuple(variant.checkpoint for variant in VARIANTS)
PARTS = [
    Part("doctor", "doctor", "compare", limit_s=150, card_gb=6),
    Part("tools", "nvidia_tools", "run", limit_s=180, card_gb=8),
    Part("main", "main_job", "run", limit_s=120, card_gb=28, checkpoints=("hybrid",)),
    Part("accuracy", "accuracy", "run", limit_s=150, card_gb=40, checkpoints=CUT),
    Part("bits", "same_bits", "run", limit_s=180, card_gb=66, checkpoints=CUT),
    Part("timings", "doctor", "time_kernels", limit_s=60, card_gb=None),
    Part("speed", "speed", "run", limit_s=240, card_gb=None, checkpoints=("dense", "mixture")),
    Part("baseline", "baseline", "run", limit_s=90, card_gb=None),
]


def some_of(choices: list[str]) -> Callable[[str], list[str]]:
    def parse(text: str) -> list[str]:
        if unknown := [name for name in text.split(",") if name not in choices]:
            raise argparse.ArgumentTypeError(f"{unknown[0]!r} is none of {', '.join(choices)}")
        return text.split(",")

    return parse


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--baton", type=Path, required=True, metavar="BIN", help="the binary, which may be gzipped")
    add("--out", type=Path, required=True, metavar="DIR", help="for report.json and log.txt")
    add("--device", default="cuda:0", help="cuda:N or cpu (default: cuda:0)")
    add("--size", choices=SIZES, default="real", help="of the models and their work (default: real)")
    for flag, choices, meaning in [
        ("--parts", [part.name for part in PARTS], "the parts to run; speed brings baseline"),
        ("--models", [variant.name for variant in VARIANTS], "the models of accuracy and bits"),
        ("--rows", [row.name for row in ROWS], "the rows of speed and baseline; G7 brings G1"),
    ]:
        add(flag, type=some_of(choices), default=choices, metavar="A,B", help=f"{meaning} ({','.join(choices)})")
    add("--no-baseline", action="store_true", help="don't time transformers")
    add("--serve-flags", type=shlex.split, default=[], metavar="FLAGS", help="more flags for the speed rows' servers")
    add(
        "--work",
        type=Path,
        action="append",
        metavar="DIR",
        help="for checkpoints; if repeated, each goes to the first with room (default: /dev/shm, then TMPDIR)",
    )
    add("--keep", action="store_true", help="leave the checkpoints there, for the next run to reuse")
    add("--fail-fast", action="store_true", help="begin no further part once one has failed")
    add("--time-scale", type=float, default=1.0, metavar="X", help="multiplies every time limit, for a slower machine")
    add("--commit", help="that the binary was built from (default: this checkout's, if it is one)")
    # argparse would take a lone flag after this one for another of its own.
    words = sys.argv[1:]
    if "--serve-flags" in words[:-1]:
        index = words.index("--serve-flags")
        words[index : index + 2] = [f"--serve-flags={words[index + 1]}"]
    arguments = parser.parse_args(words)
    if not re.fullmatch(r"cpu|cuda:\d+", arguments.device):
        parser.error("--device must be cpu or cuda:N")
    if not arguments.baton.is_file():
        parser.error(f"--baton: there is no file {arguments.baton}")
    return arguments


def output_of(*command: object) -> str | None:
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        words = [str(word) for word in command]
        return subprocess.run(words, capture_output=True, text=True, check=True, timeout=60).stdout.strip()
    return None


def describe_card(device: str) -> dict[str, Any] | None:
    if device == "cpu":
        return None
    index = int(device.removeprefix("cuda:"))
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    identity = visible[index] if index < len(visible) and visible[index] else index
    query = "--query-gpu=name,driver_version,memory.total,power.limit"
    fields = (output_of("nvidia-smi", f"--id={identity}", query, "--format=csv,noheader") or "").split(", ")
    if len(fields) != 4 or not (mebibytes := re.match(r"\d+", fields[2])):
        return None
    return {"name": fields[0], "driver": fields[1], "gb": int(mebibytes[0]) * 2**20 / 1e9, "power_limit": fields[3]}


def version_of(package: str) -> str | None:
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        return importlib.metadata.version(package)
    return None


def runnable(binary: Path, scratch: Path) -> Path:
    with binary.open("rb") as file:
        is_gzipped = file.read(2) == b"\x1f\x8b"
    if not is_gzipped and os.access(binary, os.X_OK):
        return binary.resolve()
    copy = scratch / "baton"
    copy.write_bytes(gzip.decompress(binary.read_bytes()) if is_gzipped else binary.read_bytes())
    copy.chmod(0o755)
    return copy


def make_settings(arguments: argparse.Namespace, binary: Path, card: dict[str, Any] | None) -> Settings:
    usual_work = [folder for folder in (Path("/dev/shm"), Path(tempfile.gettempdir())) if os.access(folder, os.W_OK)]
    brought = [row.against for row in ROWS if row.against and row.name in arguments.rows]
    return Settings(
        baton=str(binary),
        device=arguments.device,
        size=arguments.size,
        work=[str(folder.resolve()) for folder in arguments.work or usual_work],
        keep=arguments.keep,
        fail_fast=arguments.fail_fast,
        models=arguments.models,
        rows=arguments.rows + brought,
        serve_flags=arguments.serve_flags,
        time_scale=arguments.time_scale,
        card_gb=card["gb"] if card else None,
    )


def describe_run(arguments: argparse.Namespace, binary: Path, card: dict[str, Any] | None) -> dict[str, Any]:
    with binary.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    return {
        "date": datetime.datetime.now(datetime.UTC).isoformat(timespec="minutes"),
        "commit": arguments.commit or output_of("git", "-C", HERE, "rev-parse", "HEAD"),
        "binary_sha256": digest,
        "card": card,
        "device": arguments.device,
        "size": arguments.size,
        "serve_flags": arguments.serve_flags,
        "cores": os.cpu_count(),
        "versions": {"python": platform.python_version()}
        | {name: version_of(name) for name in ("torch", "transformers")},
    }


def accept(arguments: argparse.Namespace, scratch: Path) -> bool:
    start = time.monotonic()
    names = {*arguments.parts, *(["baseline"] if "speed" in arguments.parts else [])}
    parts = [part for part in PARTS if part.name in names and not (part.name == "baseline" and arguments.no_baseline)]
    binary, card = runnable(arguments.baton, scratch), describe_card(arguments.device)
    report = {"ok": False, "seconds": 0.0, **tidy(describe_run(arguments, binary, card)), "parts": {}}
    arguments.out.mkdir(parents=True, exist_ok=True)
    log = arguments.out / "log.txt"
    log.write_text("")

    def save() -> None:
        results = report["parts"]
        report["ok"] = len(results) == len(parts) and all(figures["ok"] for figures in results.values())
        report["seconds"] = round(time.monotonic() - start, 1)
        write_atomically(arguments.out / "report.json", compact_json(report) + "\n")

    def add_part(name: str, figures: dict[str, Any], text: str) -> None:
        results = report["parts"] | {name: figures}
        report["parts"] = {part.name: results[part.name] for part in parts if part.name in results}
        add_baseline(report["parts"])
        save()
        with log.open("a") as file:
            file.write(text)
        print(f"[{report['seconds']:5.1f} s] {name} {'is done' if figures['ok'] else 'FAILED'}", flush=True)

    save()
    with contextlib.suppress(KeyboardInterrupt):
        run_parts(parts, make_settings(arguments, binary, card), scratch, add_part)
    print(f"\n{table(report)}")
    return bool(report["ok"])


def interrupt(*_: object) -> None:
    """Stops the run in good order. `timeout` sends its signal twice, and the second must not stop the cleaning up."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    raise KeyboardInterrupt


def main() -> None:
    arguments = parse_arguments()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, interrupt)
    with tempfile.TemporaryDirectory(prefix="baton-accept-") as scratch:
        sys.exit(0 if accept(arguments, Path(scratch)) else 1)


if __name__ == "__main__":
    main()
