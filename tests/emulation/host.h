// The host twin of device.cuh and of CUDA's built-ins. Threads are fibers, run by fibers.cpp.
#define FUSER_HOST
#define DEVICE static inline
#define METHOD inline
#define CALLED static
#define __global__
#define __launch_bounds__(...)
#define __cluster_dims__(...)

struct Coordinates { unsigned x, y; };
extern Coordinates threadIdx, blockIdx, blockDim, gridDim;

char* shared_memory();
char* shared_memory_of(int block);
void __syncthreads();
void __syncwarp();
void sync_cluster();
void announce_to_cluster();
void meet_cluster();
void fail(const char* why);
void queue_copy(void* to, const void* from, int bytes);
void close_copies();
void finish_copies(int left);
// Every lane of the warp gives a word, and gets all 32.
const unsigned long long* share_in_warp(unsigned long long word);

DEVICE int lane_id() { return (threadIdx.y * blockDim.x + threadIdx.x) % 32; }

template <typename T> DEVICE T from_lane(T value, int lane) {
  unsigned long long word = 0;
  __builtin_memcpy(&word, &value, sizeof value);
  __builtin_memcpy(&value, share_in_warp(word) + lane, sizeof value);
  return value;
}
template <typename T> DEVICE T __shfl_sync(unsigned, T value, int lane) { return from_lane(value, lane); }
template <typename T> DEVICE T __shfl_xor_sync(unsigned, T value, int bits) { return from_lane(value, lane_id() ^ bits); }
template <typename T> DEVICE T __shfl_up_sync(unsigned, T value, int step) {
  return from_lane(value, lane_id() < step ? lane_id() : lane_id() - step);
}
DEVICE unsigned __ballot_sync(unsigned, bool vote) {
  const unsigned long long* votes = share_in_warp(vote);
  unsigned bits = 0;
  for (int lane = 0; lane < 32; ++lane) bits |= unsigned(votes[lane]) << lane;
  return bits;
}
DEVICE int __popc(unsigned bits) { return __builtin_popcount(bits); }
DEVICE int atomicAdd(int* to, int value) { return (*to += value) - value; }
DEVICE int __ffs(unsigned bits) { return __builtin_ffs(bits); }

template <typename T> DEVICE T* in_block(T* own, int block) {
  return (T*)(shared_memory_of(block) + ((char*)own - shared_memory()));
}
DEVICE void expect_aligned(const void* address, int bytes) {
  if ((unsigned long)address % bytes) fail("a misaligned access");
}
template <typename Pack> DEVICE Pack arrived(Pack pack) { return pack; }
DEVICE void read_once(void* to, const void* from) { __builtin_memcpy(to, from, 16); }
template <int BYTES> DEVICE void start_copy(void* to, const void* from) {
  expect_aligned(to, BYTES);
  char probe[BYTES];
  __builtin_memcpy(probe, from, BYTES);
  __builtin_memcpy(probe, to, BYTES);
  queue_copy(to, from, BYTES);
}
template <int LEFT> DEVICE void wait_for_copies() { finish_copies(LEFT); }

DEVICE unsigned bfloat16_bits(float value) {
  const unsigned bits = __builtin_bit_cast(unsigned, value);
  return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
DEVICE unsigned float16_bits(float value) { return __builtin_bit_cast(unsigned short, _Float16(value)); }
DEVICE unsigned bfloat16_pair(float low, float high) { return bfloat16_bits(low) | bfloat16_bits(high) << 16; }
DEVICE unsigned float16_pair(float low, float high) { return float16_bits(low) | float16_bits(high) << 16; }
DEVICE float from_float16(unsigned short bits) { return __builtin_bit_cast(_Float16, bits); }
DEVICE float max_or_nan(float a, float b) { return a > b || a != a ? a : b; }

// Declared here, since <cmath> would triple the time that each kernel takes to compile.
#define UNARY(name)                                                        \
  extern "C" double name(double);                                          \
  DEVICE float name(float x) { return __builtin_##name##f(x); }
#define BINARY(name)                                                       \
  extern "C" double name(double, double);                                  \
  DEVICE float name(float a, float b) { return __builtin_##name##f(a, b); }
UNARY(sqrt) UNARY(exp) UNARY(exp2) UNARY(expm1) UNARY(log) UNARY(log1p) UNARY(log2) UNARY(log10)
UNARY(sin) UNARY(cos) UNARY(tan) UNARY(asin) UNARY(acos) UNARY(atan) UNARY(sinh) UNARY(cosh)
UNARY(tanh) UNARY(asinh) UNARY(acosh) UNARY(atanh) UNARY(erf) UNARY(erfc) UNARY(lgamma)
UNARY(ceil) UNARY(floor) UNARY(trunc) UNARY(rint) UNARY(fabs)
BINARY(atan2) BINARY(hypot) BINARY(pow) BINARY(fmod) BINARY(copysign) BINARY(nextafter)
#define isinf(x) bool(__builtin_isinf(x))
#define isfinite(x) bool(__builtin_isfinite(x))
#define signbit(x) bool(__builtin_signbit(x))
#define __expf(x) exp(x)
#define fmaf __builtin_fmaf
#define fmaxf __builtin_fmaxf
DEVICE float logistic(float x) { return 1 / (1 + exp(-x)); }
template <typename T> DEVICE T rsqrt(T x) { return 1 / sqrt(x); }

template <typename T> DEVICE T erfcinv(T y) {
  if (!(y > 0 && y < 2)) return y == 0 ? __builtin_inf() : y == 2 ? -__builtin_inf() : __builtin_nan("");
  double low = -30, high = 30;
  for (int step = 0; step < 100; ++step) (erfc((low + high) / 2) > y ? low : high) = (low + high) / 2;
  return T(low);
}
template <typename T> DEVICE T erfinv(T y) { return T(erfcinv(1 - double(y))); }

template <typename T> DEVICE T take(const char*& words) {
  T value;
  __builtin_memcpy(&value, words, sizeof value);
  words += (sizeof value + 7) / 8 * 8;
  return value;
}
template <typename... Arguments> struct Invoke {
  Invoke(void (*kernel)(Arguments...), Arguments... arguments) { kernel(arguments...); }
};
template <typename... Arguments> DEVICE void invoke(void (*kernel)(Arguments...), const char* words) {
  Invoke<Arguments...>{kernel, take<Arguments>(words)...};  // braces fix the order
}
