"""Checks and times tapered on a GPU, in bfloat16. It downloads nothing, and adds each part to one JSON file."""

import argparse
import contextlib
import json
import sys
from pathlib import Path
from typing import Any

from tapered.devices import pick_device
from tapered.errors import TaperedError

from ..measuring import hardware, table
from .parts import PARTS
from .running import run_part
from .sizes import FULL, TINY


def summary(part: str, result: dict[str, Any]) -> str:
    outcome = result.get("error") or (f"{result['passed']} passed" if "passed" in result else "done")
    lines = [f"{part}, {result['seconds']:.0f} s: {outcome}\n"]
    if rows := [
        [row["task"], row["arm"], f"{row['ms']:.1f}", f"{row['over_stock']:.3f} ± {row['standard_error']:.3f}"]
        for row in result.get("timings", ())
    ]:
        lines.append(table(["task", "model", "ms", "over stock"], rows))
    held = result.get("targets", ()) if result["size"] == FULL.name else ()
    if rows := [[t["target"], f"{t['found']:.4g}", t["at_most"], "yes" if t["met"] else "NO"] for t in held]:
        lines.append(table(["target", "found", "at most", "met"], rows))
    return "\n".join(lines)


def _earlier_parts(out: Path) -> dict[str, Any]:
    if not out.exists():
        return {}
    with contextlib.suppress(ValueError, OSError):
        if isinstance(results := json.loads(out.read_bytes()), dict) and results.keys() <= PARTS.keys():
            return results
    raise TaperedError(f"{out} is not a file of this check. Give another --out.")


def main(arguments: list[str] | None = None) -> int:
    """Fails if a part does. A missed target is a figure, and no failure."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"{', '.join(PARTS)} (default: all that --out lacks)")
    parser.add_argument("--out", type=Path, default=Path("runs/gpu.json"), help="(default: %(default)s)")
    parser.add_argument("--minutes", type=float, default=7.5, help="after which a part is stopped (default: 7.5)")
    parser.add_argument("--tiny", action="store_true", help="with tiny models, to try the check itself")
    parser.add_argument("--device", default="cuda")
    args = parser.parse_args(arguments)
    try:
        if unknown := [part for part in args.parts if part not in PARTS]:
            raise TaperedError(f"There is no part {unknown[0]}. Use: {', '.join(PARTS)}.")
        device, size, results = pick_device(args.device), TINY if args.tiny else FULL, _earlier_parts(args.out)
        if device.type != "cuda" and not args.tiny:
            raise TaperedError("The full size needs a CUDA GPU. Add --tiny to try the check without one.")
        if any((past["hardware"], past["size"]) != (hardware(device), size.name) for past in results.values()):
            raise TaperedError(f"{args.out} holds the figures of another machine or size. Give another --out.")
        args.out.parent.mkdir(parents=True, exist_ok=True)
    except (TaperedError, OSError) as error:
        parser.exit(1, f"error: {error}\n")
    parts = args.parts or [part for part in PARTS if part not in results or "error" in results[part]]
    for part in parts:
        results[part] = run_part(part, size, device, args.minutes)
        (partial := args.out.with_name(f".{args.out.name}.partial")).write_text(json.dumps(results, indent=1))
        partial.replace(args.out)
        print(summary(part, results[part]), flush=True)
    print(f"{args.out} holds {sum('error' not in result for result in results.values())} of {len(PARTS)} parts.")
    return int(any("error" in results[part] for part in parts))


if __name__ == "__main__":
    sys.exit(main())
