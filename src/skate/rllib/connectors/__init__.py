"""The one connector that plain programs need."""
