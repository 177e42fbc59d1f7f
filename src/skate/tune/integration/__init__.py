"""Tune with other libraries."""
