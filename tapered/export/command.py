"""`tapered export`."""

from pathlib import Path

from ..aliases import Name
from ..checkpoint.history import Step
from ..checkpoint.loading import chosen_depth
from ..checkpoint.output import check_output, staged
from ..checkpoint.saving import Writer
from ..checkpoint.source import Source
from ..errors import TaperedError
from .cutting import cut
from .gguf_weights import architecture_for, write_gguf
from .stock import padded


def export(
    name: Name,
    out: Name,
    *,
    format: str | None = None,
    depth: int | None = None,
    overwrite: bool = False,
    revision: str | None = None,
    subfolder: str | None = None,
    command: str | None = None,
) -> str:
    """Write one exit of a checkpoint as a stock folder or a GGUF file. Returns an account of what changed.

    Args:
        name: A Hub name or a folder. `revision` and `subfolder` are as in `from_pretrained`.
        out: The folder or file to write, which `overwrite` allows to exist.
        format: "transformers" or "gguf". By default, a name that ends in .gguf gets GGUF.
        depth: The layers to keep. The default is the model's own depth.
        command: What the card gives as the way to make it again.
    """
    format = format or ("gguf" if Path(out).suffix.lower() == ".gguf" else "transformers")
    if format not in ("transformers", "gguf"):
        raise TaperedError(f"format is {format!r}. Use transformers or gguf.")
    is_gguf, source = format == "gguf", Source(name, None, revision, subfolder, whole=True)
    path, depth = (
        check_output(out, [source.files.folder], overwrite, is_file=is_gguf),
        chosen_depth(source.config, depth),
    )
    if is_gguf:
        architecture_for(source.config)
    writer = Writer(source, source.tokenizer if is_gguf else source.find_tokenizer(), source.files, out)
    step = Step.of("export", source.files, {"depth": depth}, command)
    with staged(path, overwrite) as result:
        model, step.notes = cut(source.model, depth)
        step.changes_outputs = depth != chosen_depth(source.config, None)
        source.model.warn_if_untrained(depth)
        if is_gguf:
            step.notes.append(write_gguf(model, writer.tokenizer, writer.origin.metadata, result))
        else:
            model, cost = padded(model, result.parent)
            step.notes.append(cost)
            writer.write(model, result, step)
        del model
    return "\n".join([*step.notes, f"Wrote {Path(out)}"])
