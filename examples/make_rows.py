"""Writes a made-up task to try the commands on: requests to a house, each with the call that carries it out."""

import itertools
import json
import random
from collections.abc import Iterator
from pathlib import Path

ROOMS = ("kitchen", "bedroom", "hall", "garage", "study", "attic", "cellar", "nursery", "porch", "bathroom")
DEVICES = ("lamp", "fan", "radio", "heater", "kettle", "camera")
SWITCHING = ("Turn {state} the {room} {device}", "Switch the {device} in the {room} {state}", "{room} {device} {state}")
WARMING = ("Make the {room} {degrees} degrees", "I want it at {degrees} in the {room}", "Set the {room} to {degrees}")


def requests() -> Iterator[tuple[str, str]]:
    for form, room, device, state in itertools.product(SWITCHING, ROOMS, DEVICES, ("on", "off")):
        yield form.format(room=room, device=device, state=state), f"switch({room}, {device}, {state})"
    for form, room, degrees in itertools.product(WARMING, ROOMS, range(14, 27)):
        yield form.format(room=room, degrees=degrees), f"heat({room}, {degrees})"


if __name__ == "__main__":
    rows = [json.dumps({"prompt": f"{request}\n", "completion": call}) + "\n" for request, call in requests()]
    random.Random(0).shuffle(rows)
    for name, part in {"rows.jsonl": rows[:550], "valid.jsonl": rows[550:650], "test.jsonl": rows[650:]}.items():
        with Path(name).open("x", encoding="utf-8") as file:
            file.writelines(part)
        print(f"{name}: {len(part)} rows")
