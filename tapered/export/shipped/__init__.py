"""Code that an export carries, for a runtime to import. Nothing here imports it."""
