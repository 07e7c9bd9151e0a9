"""`tapered export`."""

from pathlib import Path

from ...checkpoint.card import Origin, describe_call, write_card
from ...checkpoint.loading import Name, chosen_depth, find_tokenizer, load_model, load_tokenizer, read_config
from ...checkpoint.output import check_output, staged
from ...errors import TaperedError
from ...tapering import as_tapered_config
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

    With no `format`, a name that ends in .gguf gets GGUF.
    """
    format = format or ("gguf" if Path(out).suffix.lower() == ".gguf" else "transformers")
    if format not in ("transformers", "gguf"):
        raise TaperedError(f"format is {format!r}. Use transformers or gguf.")
    is_gguf = format == "gguf"
    config = as_tapered_config(read_config(name))
    path = check_output(out, [name], overwrite, is_file=is_gguf)
    depth = chosen_depth(config, depth)
    if is_gguf:
        architecture_for(config)
    tokenizer, origin = load_tokenizer(name) if is_gguf else find_tokenizer(name), Origin.of(name)
    source = load_model(name)
    model, notes = cut(source, depth)
    source.warn_if_untrained(depth)

    with staged(path, overwrite) as result:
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
