"""A finished run as tables: verl's dumps and our history."""
