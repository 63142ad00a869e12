"""Runs things: the command line, recipes, the trainer and its checkpoints."""
