"""How numbers are shown: as text, in tables and on axes."""
