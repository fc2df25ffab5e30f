"""What one rank runs: steps and buffers, and what they cost."""
