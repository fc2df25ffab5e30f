// Block scales for FP8. A block of 16 x 16 threads holds a tile of 128 x 128 elements. Each thread
// has a patch of 8 lines by 8 lanes; lanes run with threadIdx.x, and lines with threadIdx.y.
constexpr int PATCH = 8, PATCHES = 16;
typedef Pack<float8_e4m3fn, PATCH> Codes;

// A block's largest magnitude becomes the largest e4m3. The least scale has a finite reciprocal.
DEVICE float scale_of(float largest) { return Max::of(largest * (1.0f / 448.0f), 0x1p-126f); }

// Without their signs, floats are in the order of their bits, with NaN on top. So two in half
// precision are compared at once.
template <typename T> DEVICE uint32 larger_sizes(uint32 sizes, uint32 word) {
  if constexpr (sizeof(T) == 4) return Max::of(sizes, word & 0x7fffffffu);
#if __CUDA_ARCH__
  return __vmaxu2(sizes, word & 0x7fff7fffu);
#else
  return Max::of(sizes & 0xffffu, word & 0x7fffu) | Max::of(sizes & 0xffff0000u, word & 0x7fff0000u);
#endif
}

template <bool BY_LANE, typename T> DEVICE void largest_in_patch(const Pack<T, PATCH>* patch, float* largest) {
  constexpr int WORDS = sizeof(patch->words) / 4;
  Pack<T, PATCH> sizes[BY_LANE ? 1 : PATCH] = {};
#pragma unroll
  for (int i = 0; i < PATCH * WORDS; ++i) {
    uint32& own = BY_LANE ? sizes[0].words[i % WORDS] : sizes[i / WORDS].words[0];
    own = larger_sizes<T>(own, patch[i / WORDS].words[i % WORDS]);
  }
#pragma unroll
  for (int i = 0; i < PATCH; ++i)
    largest[i] = BY_LANE ? sizes[0].at(i) : Max::of(sizes[i].at(0), sizes[i].at(1));
}

// Each of these gives a thread the 8 scales of its patch. `slots` has room for 1024 floats.
template <typename T> DEVICE void line_scales(const Pack<T, PATCH>* patch, float* scales, float*) {
  largest_in_patch<false>(patch, scales);
#pragma unroll
  for (int i = 0; i < PATCH; ++i) scales[i] = scale_of(over_lanes<Max, 1, PATCHES>(scales[i]));
}

template <typename T> DEVICE void lane_scales(const Pack<T, PATCH>* patch, float* scales, float* slots) {
  largest_in_patch<true>(patch, scales);
  over_y<Max, PATCHES, PATCHES, PATCH>(scales, slots);
#pragma unroll
  for (int i = 0; i < PATCH; ++i) scales[i] = scale_of(scales[i]);
}

template <typename T> DEVICE void tile_scales(const Pack<T, PATCH>* patch, float* scales, float* slots) {
  largest_in_patch<false>(patch, scales);
  float largest = over_lanes<Max, 1, PATCHES>(collect<Max, PATCH>(scales, 0.0f));
  over_y<Max, PATCHES, PATCHES, 1>(&largest, slots);
#pragma unroll
  for (int i = 0; i < PATCH; ++i) scales[i] = scale_of(largest);
}

// The patch's codes, with a pack for each line, or if TURNED for each lane.
template <bool BY_LANE, bool TURNED, typename T>
DEVICE void encode(const Pack<T, PATCH>* patch, const float* scales, Codes* codes) {
  float inverses[PATCH];
#pragma unroll
  for (int i = 0; i < PATCH; ++i) inverses[i] = 1.0f / scales[i];
#pragma unroll
  for (int i = 0; i < PATCH; ++i) {
    float steps[PATCH];
#pragma unroll
    for (int j = 0; j < PATCH; ++j) {
      const int line = TURNED ? j : i, lane = TURNED ? i : j;
      steps[j] = patch[line].at(lane) * inverses[BY_LANE ? lane : line];
    }
#pragma unroll
    for (int j = 0; j < PATCH; j += 4)
      codes[i].words[j / 4] = Float8<3>::clamped_pair(steps[j], steps[j + 1]) |
                              Float8<3>::clamped_pair(steps[j + 2], steps[j + 3]) << 16;
  }
}

// Threads (x, y) and (y, x) swap their turned patches, which transposes the tile. The XOR spreads
// the threads of a warp over the banks.
DEVICE void swap_patches(Codes* codes, Codes* tile) {
  const int x = threadIdx.x, y = threadIdx.y;
#pragma unroll
  for (int i = 0; i < PATCH; ++i) tile[(x * PATCH + i) * PATCHES + (x ^ y)] = codes[i];
  __syncthreads();
#pragma unroll
  for (int i = 0; i < PATCH; ++i) codes[i] = tile[(y * PATCH + i) * PATCHES + (x ^ y)];
}
