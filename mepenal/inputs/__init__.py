"""Users' columns and rows, from any library, as plain values."""
