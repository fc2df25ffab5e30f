// Kernels that serve measurements, and compute nothing.
typedef unsigned long long uint64;

static __device__ uint64 now() {
  uint64 nanoseconds;
  asm volatile("mov.u64 %0, %globaltimer;" : "=l"(nanoseconds));
  return nanoseconds;
}

// Reads all of `from` and writes all of `to`, repeating what it read, and lasts `nanoseconds`.
template <typename Word>
static __device__ void spread(const Word* from, uint64 read, Word* to, uint64 written) {
  const uint64 step = gridDim.x * blockDim.x;
  unsigned seen = 0;
  for (uint64 first = blockIdx.x * blockDim.x + threadIdx.x; first < read; first += 4 * step) {
    Word words[4];
#pragma unroll
    for (int i = 0; i < 4; ++i)
      if (first + i * step < read) words[i] = from[first + i * step];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (first + i * step >= read) break;
      seen ^= words[i].x;
      for (uint64 at = first + i * step; at < written; at += read) to[at] = words[i];
    }
  }
  asm volatile("" ::"r"(seen));
  if (seen == 0x5eed5eed && now() == 0) __trap();  // so that no read is optimized away
}

// Its blocks come in pairs, as NCCL's do here.
extern "C" __global__ void __launch_bounds__(1024)
#if __CUDA_ARCH__ >= 900
    __cluster_dims__(2, 1, 1)
#endif
    occupy(const void* from, uint64 read, void* to, uint64 written, uint64 nanoseconds) {
  const uint64 start = now();
  if ((uint64(from) | read | uint64(to) | written) % 16) spread((const uchar1*)from, read, (uchar1*)to, written);
  else spread((const uint4*)from, read / 16, (uint4*)to, written / 16);
  if (threadIdx.x == 0)
    while (now() - start < nanoseconds) {}
}
