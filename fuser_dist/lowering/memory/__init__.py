"""The passes that give buffers their addresses, and share them."""
