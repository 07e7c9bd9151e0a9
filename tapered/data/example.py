"""A made-up task to try the commands on: requests to a house, each with the call that carries it out."""

import random

from .columns import Row

NAME = "example:home"
_ROWS = 2000
_WORDS = {
    "room": "kitchen|bedroom|hall|garage|study|attic|cellar|nursery|porch|bathroom|living room|guest room",
    "device": "lamp|fan|radio|heater|kettle|camera|speaker|oven|television|air filter",
    "state": "on|off",
    "degrees": "|".join(map(str, range(14, 27))),
    "minutes": "|".join(map(str, range(2, 61))),
    "day": "today|tomorrow|Monday|Tuesday|Wednesday|Thursday|Friday|Saturday|Sunday",
    "verb": "clean|fix|sell|return|collect|paint|order|pack|check|move|wash|find",
    "thing": "bike|keys|car|parcel|windows|tickets|ladder|books|fence|sofa|boots|printer|tent|clock|rug",
    "food": "milk|eggs|bread|rice|apples|coffee|butter|lemons|olive oil|black tea|onions|cheese|honey|flour|beans",
    "genre": "jazz|blues|folk|opera|reggae|techno|soul|piano music|hip hop|hard rock",
}
# Each call, and the ways to ask for it.
_CALLS = {
    "switch({room}, {device}, {state})": (
        "turn {state} the {room} {device}",
        "switch the {device} in the {room} {state}",
        "I want the {device} {state} in the {room}",
    ),
    "switch({room}, lamp, on)": ("it is too dark in the {room}", "light up the {room}"),
    "heat({room}, {degrees})": (
        "make the {room} {degrees} degrees",
        "I want it at {degrees} in the {room}",
        "set the {room} to {degrees}",
    ),
    "timer({minutes})": ("wake me in {minutes} minutes", "start a {minutes} minute timer"),
    "remind({day}, {verb} the {thing})": (
        "remind me to {verb} the {thing} {day}",
        "{day} I must {verb} the {thing}",
        "do not let me forget to {verb} the {thing} {day}",
    ),
    "buy({food})": ("we are out of {food}", "put {food} on the shopping list"),
    "play({genre}, {room})": ("play some {genre} in the {room}", "fill the {room} with {genre}"),
}
_OPENINGS = ("", "", "please ", "hey, ", "house, ", "okay, ")
_ENDINGS = ("", "", ".", ", thanks", " please", "!")


def example_rows() -> list[Row]:
    """The same rows every time, and no prompt twice."""
    draw = random.Random(0).choice
    rows: dict[str, Row] = {}
    while len(rows) < _ROWS:
        words = {name: draw(choices.split("|")) for name, choices in _WORDS.items()}
        call = draw(list(_CALLS))
        request = draw(_OPENINGS) + draw(_CALLS[call]).format(**words) + draw(_ENDINGS)
        prompt = f"{request[0].upper()}{request[1:]}\n"
        rows[prompt] = {"prompt": prompt, "completion": call.format(**words)}
    return list(rows.values())
