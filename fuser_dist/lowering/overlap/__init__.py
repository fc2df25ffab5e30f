"""Hides communication behind compute: buckets, chunks, and the order of the work."""
