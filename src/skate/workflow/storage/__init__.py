"""Where workflows and virtual actors are kept: one schema, on SQLite or PostgreSQL."""
