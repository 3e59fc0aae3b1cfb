"""The report as a file, and as a short table."""

import json
from typing import Any

LINE_WIDTH = 160
FAILURES_SHOWN = 4


def compact_json(value: Any, indent: str = "") -> str:
    """One line for whatever fits on one."""
    line = json.dumps(value, ensure_ascii=False)
    if len(indent + line) <= LINE_WIDTH or not isinstance(value, dict | list):
        return line
    inner = indent + "  "
    if isinstance(value, list):
        return "[\n" + ",\n".join(inner + compact_json(item, inner) for item in value) + f"\n{indent}]"
    items = (
        f"{inner}{json.dumps(key, ensure_ascii=False)}: {compact_json(item, inner)}" for key, item in value.items()
    )
    return "{\n" + ",\n".join(items) + f"\n{indent}}}"


def speed_rows(parts: dict[str, Any]) -> dict[str, Any]:
    rows = parts.get("speed", {}).get("rows", {})
    return {name: rows[name] for name in sorted(rows) if "tokens_per_second" in rows[name]}


def add_baseline(parts: dict[str, Any]) -> None:
    """Sets each speed row beside its baseline, once both are known."""
    for name, row in speed_rows(parts).items():
        if theirs := parts.get("baseline", {}).get("rows", {}).get(name):
            ratio = row["tokens_per_second"] / theirs["tokens_per_second"]
            row |= {"times_baseline": round(ratio, 2), "beats_baseline": ratio > 1}


def speed_lines(parts: dict[str, Any]) -> list[str]:
    lines = []
    if ceilings := parts.get("speed", {}).get("ceilings"):
        text = "Copies {copy_gb_s:g} GB/s; products {burst_tflop_s:g} TFLOP/s, or {sustained_tflop_s:g} sustained"
        lines += ["", text.format(**ceilings)]
        lines.append(f"{'Row':<33}{'Tokens/s':>9}  {'Share':<18}{'Target':<12}{'× PyTorch':<11}Slowest kernels")
    for name, row in speed_rows(parts).items():
        share = f"{row['share']:.0%} of {row['of']}"
        target = f"{row['target']:.0%} {'met' if row['met'] else 'MISSED'}"
        slowest = list(row.get("slowest_kernels", {}).items())[:3]
        kernels = ", ".join(f"{kernel} {figures['share']:.0%}" for kernel, figures in slowest)
        work = f"{name} {row['work']:<30}{row['tokens_per_second']:>9,.1f}"
        lines.append(f"{work}  {share:<18}{target:<12}{row.get('times_baseline', '')!s:<11}{kernels}")
    return lines


def skips(figures: Any) -> set[str]:
    if not isinstance(figures, dict):
        return set()
    return {reason for key, item in figures.items() for reason in ([item] if key == "skipped" else skips(item))}


def table(report: dict[str, Any]) -> str:
    lines = []
    for name, part in report["parts"].items():
        verdict = "FAILED" if not part["ok"] else "skipped" if "skipped" in part else "ok"
        lines.append(f"{name:<10}{verdict:<8}{part['seconds']:>6.1f} s")
        lines += [f"    {' '.join(failure.split())[:240]}" for failure in part["failures"][:FAILURES_SHOWN]]
        if len(part["failures"]) > FAILURES_SHOWN:
            lines.append(f"    and {len(part['failures']) - FAILURES_SHOWN} more")
        lines += [f"    skipped: {reason}" for reason in sorted(skips(part))]
    verdict = "Every check held" if report["ok"] else "Not every check held"
    return "\n".join([*lines, *speed_lines(report["parts"]), "", f"{verdict}, in {report['seconds']:.0f} s."])
