"""Models, written with the public API only."""
