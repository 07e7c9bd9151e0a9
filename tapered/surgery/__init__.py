"""The units that a model can lose, and rebuilding it without them."""
