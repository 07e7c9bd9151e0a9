"""`tapered export`."""

from pathlib import Path

from ..aliases import Name
from ..checkpoint.card import describe_call, write_card
from ..checkpoint.loading import chosen_depth
from ..checkpoint.output import check_output, staged
from ..checkpoint.source import Source
from ..errors import TaperedError
from .cutting import cut
from .gguf_weights import architecture_for, write_gguf
from .stock import write_stock


def export(
    name: Name,
    out: Name,
    *,
    format: str | None = None,
    depth: int | None = None,
    overwrite: bool = False,
    command: str | None = None,
) -> str:
    """Write one exit of a checkpoint as a stock folder or a GGUF file. Returns an account of what changed.

    Args:
        name: A Hub name or a folder.
        out: The folder or file to write, which `overwrite` allows to exist.
        format: "transformers" or "gguf". By default, a name that ends in .gguf gets GGUF.
        depth: The layers to keep. The default is the model's own depth.
        command: What the card gives as the way to make it again.
    """
    format = format or ("gguf" if Path(out).suffix.lower() == ".gguf" else "transformers")
    if format not in ("transformers", "gguf"):
        raise TaperedError(f"format is {format!r}. Use transformers or gguf.")
    is_gguf, source = format == "gguf", Source(name)
    path, depth = check_output(out, [name], overwrite, is_file=is_gguf), chosen_depth(source.config, depth)
    if is_gguf:
        architecture_for(source.config)
    tokenizer, origin = source.tokenizer if is_gguf else source.find_tokenizer(), source.origin
    with staged(path, overwrite) as result:
        model, notes = cut(source.model, depth)
        source.model.warn_if_untrained(depth)
        if is_gguf:
            notes.append(write_gguf(model, tokenizer, origin.metadata, result))
        else:
            stock_config, cost = write_stock(model, result, result.parent)
            notes.append(cost)
            if tokenizer is not None:
                tokenizer.save_pretrained(result)
            command = command or describe_call("tapered.export", name, out, depth=depth)
            write_card(result, str(out), stock_config, origin, command, "\n".join(notes))
    return "\n".join([*notes, f"Wrote {Path(out)}"])
