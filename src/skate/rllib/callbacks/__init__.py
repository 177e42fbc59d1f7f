"""Hooks for a program's own code."""
