"""Measurements. docs/performance.md gives their commands and results."""
