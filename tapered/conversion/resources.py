"""Refuses, before the work starts, a conversion that the machine cannot hold."""

import shutil
from collections.abc import Iterator
from pathlib import Path

import torch

from ..aliases import Config
from ..checkpoint.output import existing_parent, work_folder
from ..configuration.counting import count_parameters, empty_model
from ..configuration.model_shape import Kind
from ..devices import CPU, require_memory, require_room
from ..surgery.blocks import blocks_of
from .options import Options
from .processes import process_count
from .sizing.planning import Plan


def check_resources(
    source: Config,
    target: Config,
    options: Options,
    tokens: int,
    device: torch.device,
    out: Path | None,
    fix_for_size: str | None = None,
) -> None:
    """The estimates are lower bounds, so that nothing which would have fitted is refused.

    `fix_for_size` replaces the advice for a model that is too large to hold whole.
    """
    model = empty_model(target)
    itemsize = (source.dtype or torch.float32).itemsize
    parameters = count_parameters(model)
    whole = count_parameters(empty_model(source))
    by_gradients = options.weighs_by_gradients(source, target)
    changes = Plan.between(source, target).changes

    widest = max(map(count_parameters, model.base_model.decoder_layers))
    require_memory("The result's widest layer", 8 * widest, CPU, "Lower the widths or the budget.")
    if out is None:
        fix = "Lower the widths or the budget, or stream it to disk with tapered.convert_checkpoint."
        require_memory("The result", itemsize * parameters, CPU, fix)
    else:
        free = shutil.disk_usage(existing_parent(work_folder(out))).free
        # Healing keeps the converted model, and for a moment two checkpoints of float32 weights and Adam moments.
        needed = parameters * (2 * itemsize + 16 if options.heal_tokens else itemsize)
        require_room("The result cannot fit on the disk", needed, free, "Lower the widths, or free some.")
    if by_gradients:
        fix = fix_for_size or "Cut only MLPs, on running text and with no healing, which goes a layer at a time."
        require_memory("The source, in float32,", 4 * whole, device, fix)
        weighs_all = options.is_measured or options.cut is not None
        narrowed = [-old < change < 0 for old, change in zip(source.widths, changes, strict=True)]
        sizes = [size for size, is_cut in zip(_statistics_sizes(source), narrowed, strict=True) if weighs_all or is_cut]
        require_memory("The neurons' statistics", 4 * sum(sizes), CPU, fix)
    cut = [old for old, change in zip(source.widths, changes, strict=True) if change < 0]
    if cut:
        require_memory("Fitting one layer", 12 * max(cut) ** 2, device, "Use a device with more memory.")
    if cut or options.exit_lens:
        require_memory("The calibration text", 8 * tokens * source.hidden_size, CPU, "Lower --samples.")
    if options.heal_tokens:
        needed = healing_bytes(whole, parameters, process_count())
        require_memory(
            "Healing", needed, device, fix_for_size or "Drop --heal-tokens, and train the result with --lora."
        )


def healing_bytes(source_parameters: int, result_parameters: int, processes: int = 1) -> int:
    """In float32: the teacher, and the student with its gradients and two Adam moments, which FSDP shares out."""
    student = result_parameters + max(0, source_parameters - result_parameters) // 3  # in its first round
    return 4 * source_parameters + 16 * student // processes


def _statistics_sizes(source: Config) -> Iterator[int]:
    """For each layer. Each MLP and each expert has a square matrix for its neurons, and one for its output."""
    for blocks in blocks_of(empty_model(source)):
        parts = blocks[Kind.MLP].parts if Kind.MLP in blocks else []
        yield sum(part.count**2 + source.hidden_size**2 for part in parts)
