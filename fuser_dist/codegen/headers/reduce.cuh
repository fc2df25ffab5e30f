// Reductions across threads. Each combines in a fixed order, and gives all its threads one result.
constexpr uint32 WARP = 0xffffffffu;

// A team of X threads lies within one warp, or is a whole block.
template <int X> DEVICE void sync_team() {
  if (X <= 32) __syncwarp();
  else __syncthreads();
}

// Over the lanes whose numbers differ only in the bits from LOW up to, but without, HIGH.
template <typename Op, int LOW, int HIGH, typename T> DEVICE T over_lanes(T value) {
#pragma unroll
  for (int bit = LOW; bit < HIGH; bit *= 2) value = Op::of(value, T(__shfl_xor_sync(WARP, +value, bit)));
  return value;
}

// The WARPS warps in each of BLOCKS blocks leave their values in every block's `slots`, and after
// a barrier each `collect`s them.
template <int WARPS, int BLOCKS, typename T> DEVICE void post(T* slots, T value, int block) {
  const int lane = threadIdx.x % 32;
  T* slot = slots + block * WARPS + threadIdx.x / 32;
  if (lane < BLOCKS) *(BLOCKS > 1 ? in_block(slot, lane) : slot) = value;
}

template <typename Op, int COUNT, typename T> DEVICE T collect(const T* slots, T value) {
  if constexpr (COUNT <= 8) {
#pragma unroll
    for (int i = 0; i < COUNT; ++i) value = Op::of(value, slots[i]);
    return value;
  } else {
#pragma unroll
    for (int i = 0; i < COUNT; i += 32)
      if (i + threadIdx.x % 32 < COUNT) value = Op::of(value, slots[i + threadIdx.x % 32]);
    return over_lanes<Op, 1, 32>(value);
  }
}

// Combines the N values of the MEMBERS threads of a team, however they lie in their block. It is
// slower than the routines for whole warps. `slots` holds N values for each member of this team.
template <typename Op, int MEMBERS, int N, typename T> DEVICE void over_team(T* values, T* slots, int member) {
  __syncthreads();
  for (int i = 0; i < N; ++i) slots[i * MEMBERS + member] = values[i];
  __syncthreads();
  for (int i = 0; i < N; ++i) {
    values[i] = slots[i * MEMBERS];
    for (int other = 1; other < MEMBERS; ++other) values[i] = Op::of(values[i], slots[i * MEMBERS + other]);
  }
}

// Combines the N values of the threads that share threadIdx.x, in a block of X by Y threads.
// X is a power of two below 32, or a multiple of 32. `slots` holds N values for each warp or line.
template <typename Op, int X, int Y, int N, typename T> DEVICE void over_y(T* values, T* slots) {
  constexpr int IN_WARP = X < 32 ? 32 / X : 1, PARTS = Y / IN_WARP;
#pragma unroll
  for (int i = 0; i < N; ++i) values[i] = over_lanes<Op, X, 32>(values[i]);
  if constexpr (PARTS > 1) {
    __syncthreads();
    if (threadIdx.y % IN_WARP == 0) {
#pragma unroll
      for (int i = 0; i < N; ++i) slots[(threadIdx.y / IN_WARP * N + i) * X + threadIdx.x] = values[i];
    }
    __syncthreads();
    for (int i = threadIdx.y; i < N; i += Y) {
      T total = slots[i * X + threadIdx.x];
#pragma unroll
      for (int part = 1; part < PARTS; ++part) total = Op::of(total, slots[(part * N + i) * X + threadIdx.x]);
      slots[i * X + threadIdx.x] = total;
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] = slots[i * X + threadIdx.x];
  }
}

// Goes on from `over_y`, across the BLOCKS blocks of a cluster. A block has at least that many lines
// of threads. `slots` holds N * X values for each block, and serves only once.
template <typename Op, int X, int BLOCKS, int N, typename T> DEVICE void over_cluster(T* values, T* slots, int block) {
  T* const own = slots + threadIdx.x;
  if (threadIdx.y < BLOCKS) {
#pragma unroll
    for (int i = 0; i < N; ++i) *in_block(own + (block * N + i) * X, threadIdx.y) = values[i];
  }
  sync_cluster();
#pragma unroll
  for (int i = 0; i < N; ++i) {
    values[i] = own[i * X];
#pragma unroll
    for (int other = 1; other < BLOCKS; ++other) values[i] = Op::of(values[i], own[(other * N + i) * X]);
  }
}
