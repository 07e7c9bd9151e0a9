"""Cutting and refitting: from the units that are to go to the new weights of those that stay."""
