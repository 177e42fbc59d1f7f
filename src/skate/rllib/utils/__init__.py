"""Small helpers that RLlib programs import."""
