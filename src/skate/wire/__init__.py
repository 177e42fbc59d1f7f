"""Typed messages, framing and connections."""
