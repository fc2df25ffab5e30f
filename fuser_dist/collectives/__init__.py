"""The communicator, and the transports that move tensors between ranks."""
