"""The `cuda` backend: generated kernels, cuBLASLt, cuDNN and NCCL, replayed through CUDA graphs."""
