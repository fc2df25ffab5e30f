"""The passes that turn the sharded program into one rank's kernels."""
