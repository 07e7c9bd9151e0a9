"""Decoders as researchers write them, each in another style."""
