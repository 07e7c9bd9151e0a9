"""Weighing: how much harm the loss of each unit would do. It has two forms, which also make the cut."""
