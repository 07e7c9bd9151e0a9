"""In vLLM or MLX, the speed of the export with real widths over that of the padded one."""

import argparse
import statistics
import tempfile
from pathlib import Path

import torch

import tapered

from .elsewhere import run_in
from .measuring import hardware, table

FORMATS = {"vllm": "decilm", "mlx_lm": "mlx"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("runtime", choices=FORMATS)
    parser.add_argument("--environments", type=Path, required=True, help="the folder of scripts/check_runtimes.sh")
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--tokens", type=int, default=32, help="in each prompt, and to write")
    args = parser.parse_args()
    prompts = torch.randint(100, 1000, (args.batch, args.tokens), generator=torch.Generator().manual_seed(0)).tolist()
    options = {"enforce_eager": True, "dtype": "float32", "max_model_len": 4 * args.tokens}
    job = {"prompts": prompts, "new": args.tokens, "rounds": 3}
    job["options"] = options if args.runtime == "vllm" else {"trust_remote_code": True}
    rows = []
    with tempfile.TemporaryDirectory() as work:
        for format in ("transformers", FORMATS[args.runtime]):
            tapered.export(args.model, folder := Path(work, format), format=format)
            (result,) = run_in(args.environments, args.runtime, [job | {"folder": folder}])
            rates = [args.batch * args.tokens / seconds for seconds in result["seconds"]]
            size = sum(file.stat().st_size for file in folder.glob("*.safetensors"))
            rows.append(
                [format, f"{size / 1e6:.0f}", statistics.median(rates), f"{min(rates):.1f} to {max(rates):.1f}"]
            )
    rows = [[*row[:2], f"{row[2]:.1f}", row[3], f"{row[2] / rows[0][2]:.2f}"] for row in rows]
    print(f"{hardware(torch.device('cpu'))}, {args.runtime} {result['version']}\n")
    print(table(["format", "MB", "tokens a second", "range", "over padded"], rows))


if __name__ == "__main__":
    main()
