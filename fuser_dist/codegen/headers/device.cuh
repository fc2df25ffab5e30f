// The instructions that only a GPU has. A host build defines FUSER_HOST and brings its own.
typedef long long int64;
typedef unsigned long long uint64;
typedef unsigned int uint32;

#ifndef FUSER_HOST
#define DEVICE static __device__ __forceinline__
#define METHOD __device__ __forceinline__
#define CALLED static __device__ __noinline__

DEVICE char* shared_memory() {
  extern __shared__ __align__(1024) char memory[];  // as tiles need it
  return memory;
}

// Two floats, rounded to nearest even, in the halves of one word.
DEVICE uint32 bfloat16_pair(float low, float high) {
#if __CUDA_ARCH__ >= 800
  uint32 word;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  return word;
#else
  const uint32 a = __float_as_uint(low), b = __float_as_uint(high);
  return (low != low ? 0x7fffu : (a + 0x7fffu + (a >> 16 & 1)) >> 16) |
         (high != high ? 0x7fff0000u : (b + 0x7fffu + (b >> 16 & 1)) & 0xffff0000u);
#endif
}

DEVICE uint32 float16_pair(float low, float high) {
  uint32 word;
  asm("{.reg .f16 a, b; cvt.rn.f16.f32 a, %1; cvt.rn.f16.f32 b, %2; mov.b32 %0, {a, b};}"
      : "=r"(word) : "f"(low), "f"(high));
  return word;
}

DEVICE float from_float16(unsigned short bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

DEVICE float max_or_nan(float a, float b) {
#if __CUDA_ARCH__ >= 800
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
#else
  return a > b || a != a ? a : b;
#endif
}

// 1 / (1 + exp(-x)). Neither step needs subnormal numbers, and without them each is one instruction.
DEVICE float logistic(float x) {
  float power, result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x * -1.4426950408889634f));
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(1.0f + power));
  return result;
}

DEVICE void expect_aligned(const void*, int) {}

// Keeps the compiler from moving the use of a guarded load into its branch, where a thread would
// wait for each load before it starts the next.
template <typename Pack> DEVICE Pack arrived(Pack pack) {
  asm("" : "+h"(pack.words[0]));
  return pack;
}

// Loads 16 bytes that should be the first to leave the L2 cache.
DEVICE void read_once(void* to, const void* from) {
  uint4& words = *static_cast<uint4*>(to);
#if __CUDA_ARCH__ >= 800
  uint64 policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  asm volatile("ld.global.nc.L2::cache_hint.v4.u32 {%0, %1, %2, %3}, [%4], %5;"
               : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w) : "l"(from), "l"(policy));
#else
  words = *static_cast<const uint4*>(from);
#endif
}

// Starts to copy 4, 8 or 16 bytes from global to shared memory.
template <int BYTES> DEVICE void start_copy(void* to, const void* from) {
#if __CUDA_ARCH__ >= 800
  const uint32 address = uint32(__cvta_generic_to_shared(to));
  if (BYTES == 16) asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(address), "l"(from));
  else asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(address), "l"(from), "n"(BYTES));
#else
  for (int i = 0; i < BYTES / 4; ++i) static_cast<uint32*>(to)[i] = static_cast<const uint32*>(from)[i];
#endif
}

DEVICE void close_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Waits for this thread's closed groups of copies, all but the last LEFT.
template <int LEFT> DEVICE void wait_for_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(LEFT) : "memory");
#endif
}

#if __CUDA_ARCH__ >= 900
// A block may touch another's shared memory once it has announced itself and met the others.
DEVICE void announce_to_cluster() { asm volatile("barrier.cluster.arrive.relaxed;"); }
DEVICE void meet_cluster() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

DEVICE void sync_cluster() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

template <typename T> DEVICE T* in_block(T* own, int block) {
  asm("mapa.u64 %0, %0, %1;" : "+l"(own) : "r"(block));
  return own;
}
#else
DEVICE void sync_cluster() { __syncthreads(); }
template <typename T> DEVICE T* in_block(T* own, int) { return own; }
#endif
#endif
