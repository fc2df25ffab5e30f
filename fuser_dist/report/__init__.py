"""Shows a plan to its user: as text, and as a page with pictures."""
