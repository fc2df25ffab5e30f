"""Turns segments into CUDA source: schedulers over one indexer and one printer."""
