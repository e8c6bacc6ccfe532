"""Users' files in, rows out."""
