"""The passes that turn a program for one microbatch into a loop, and a loop into a pipeline."""
