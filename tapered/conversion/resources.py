"""Refuses, before the work starts, a conversion that the machine cannot hold."""

import shutil
from pathlib import Path

import torch

from ..aliases import Config
from ..checkpoint.output import existing_parent, work_folder
from ..configuration.counting import count_parameters, empty_model
from ..devices import CPU, require_memory, require_room
from ..surgery.neurons import neurons_of
from .healing.running import process_count
from .options import Options
from .sizing.planning import Plan


def check_resources(
    source: Config, target: Config, options: Options, tokens: int, device: torch.device, out: Path | None
) -> None:
    """The estimates are lower bounds, so that nothing which would have fitted is refused."""
    model, itemsize = empty_model(target), (source.dtype or torch.float32).itemsize
    parameters, whole = count_parameters(model), count_parameters(empty_model(source))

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
    if options.answers_only:
        require_memory("The source, in float32,", 4 * whole, device, "Drop --answers-only to cut a layer at a time.")
        layers, spec = empty_model(source).base_model.decoder_layers, source.family.mlp
        squares = sum(part.width**2 + source.hidden_size**2 for layer in layers for part in neurons_of(layer, spec))
        require_memory("The neurons' statistics", 4 * squares, CPU, "Drop --answers-only.")
    cut = [old for old, change in zip(source.widths, Plan.between(source, target).changes, strict=True) if change < 0]
    if cut:
        require_memory("Fitting one layer", 12 * max(cut) ** 2, device, "Use a device with more memory.")
    if cut or options.exit_lens:
        require_memory("The calibration text", 8 * tokens * source.hidden_size, CPU, "Lower --samples.")
    if options.heal_tokens:
        # In float32: the teacher, and the student with its gradients and two Adam moments, which FSDP shares out.
        student = parameters + (whole - parameters) // 3 if options.answers_only else parameters  # in its first stage
        needed = 4 * whole + 16 * student // process_count()
        require_memory("Healing", needed, device, "Drop --heal-tokens, and train the result with --lora.")
