"""A user's own architecture. The registered checkpoints hold a hash of these files, so they never change."""
