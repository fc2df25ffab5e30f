// The instructions that attention needs beyond tiles.cuh: the tensor cores and background copies of
// all GPUs from sm_80 on, and quick approximations. tests/emulation/tiles.h has a host twin of each.
#ifndef FUSER_HOST
// A warp adds a product of 16 rows by 8 columns, over 16 terms. `sums` and `a` lie as for `multiply`.
template <typename T> DEVICE void multiply_in_warp(float* sums, const uint32* a, const uint32* b);
#define MULTIPLY_IN_WARP(T, KIND)                                                                        \
  template <> METHOD void multiply_in_warp<T>(float* sums, const uint32* a, const uint32* b) {          \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." KIND "." KIND ".f32"                                    \
        " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                               \
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                                     \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));                             \
  }
MULTIPLY_IN_WARP(bfloat16, "bf16")
MULTIPLY_IN_WARP(float16, "f16")

// Like `load_fragment`, with each square of 8 by 8 transposed.
DEVICE void load_transposed_fragment(uint32* words, const void* from) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3]) : "r"(shared_address(from)) : "memory");
}

// Starts to copy 16 bytes to shared memory. If they are not `inside`, it reads nothing and writes zeros.
DEVICE void copy_or_clear(void* to, const void* from, bool inside) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from), "r"(inside ? 16 : 0) : "memory");
}

// One of the barrier's arrivals, made once this thread's copies so far have landed.
DEVICE void arrive_after_copies(Barrier* barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(barrier)) : "memory");
}

// The warp arrives once. A branch here could make the compiler doubt that its lanes stay together.
DEVICE void arrive_as_warp(Barrier* barrier) {
  __syncwarp();
  asm volatile("{.reg .pred p; setp.eq.u32 p, %1, 0; @p mbarrier.arrive.shared::cta.b64 _, [%0];}"
               ::"r"(shared_address(barrier)), "r"(threadIdx.x % 32) : "memory");
}

// `wait_for`, for GPUs that cannot sleep at a barrier.
DEVICE void poll_for(Barrier* barrier, int parity) {
  for (uint32 polls = 0; !has_ended(barrier, parity); ++polls) {
#ifdef MOST_POLLS
    fault_if(polls > 16 * MOST_POLLS);
#endif
  }
}

// Hopper's copy engine starts to load a multiple of 16 bytes, which count at the barrier.
DEVICE void load_bytes(void* to, const void* from, int bytes, Barrier* barrier) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
               ::"r"(shared_address(to)), "l"(from), "r"(bytes), "r"(shared_address(barrier)) : "memory");
}

// `load_box`, for data that should be the first to leave the L2 cache.
DEVICE void load_box_once(void* to, const TensorMap& map, Barrier* barrier, int x, int y, int z, int w) {
  asm volatile("{.reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy, 1.0;"
               " cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
               " [%0], [%1, {%3, %4, %5, %6}], [%2], policy;}"
               ::"r"(shared_address(to)), "l"(&map), "r"(shared_address(barrier)), "r"(x), "r"(y), "r"(z), "r"(w) : "memory");
}

// It brings the box that `load_box` would load into the L2 cache.
DEVICE void prefetch_box(const TensorMap& map, int x, int y, int z, int w) {
  asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];" ::"l"(&map), "r"(x), "r"(y), "r"(z), "r"(w) : "memory");
}

// One instruction each. The power is good to 22 bits, and the tangent to 11.
DEVICE float quick_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
DEVICE float quick_tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}
#endif
