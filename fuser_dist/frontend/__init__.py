"""What users call: arrays, `jit` and `grad`."""
