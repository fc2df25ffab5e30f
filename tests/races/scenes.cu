// What each rank runs, three times over: a kernel that writes its source, one that meets the other
// ranks, and one that checks the result. In a meeting, each block's first warp plays the product.
constexpr int ROW = 256, BAND = 8, PART_ROWS = 2 * BAND, PART = PART_ROWS * ROW, WHOLE = RANKS * PART;  // floats
constexpr int SOURCE_START = WINDOW_START + 4 * WHOLE, RESULT_START = SOURCE_START + 4 * WHOLE;

struct Scene {
  int rank, round, stage;

  DEVICE bool is_first() { return blockIdx.x + threadIdx.x == 0; }
  METHOD float term(int member, int at) const { return (at + 3 * round) % 11 + 16 * member; }
  METHOD float total(int at) const { return RANKS * term(0, at) + 8 * RANKS * (RANKS - 1); }
  METHOD float* at(int start) const { return (float*)(memory_of(rank) + start); }

  METHOD Peers peers() const {
    static const uint32 never = 0;
    Peers own = {{}, {}, rank, &never};
    for (int m = 0; m < RANKS; ++m) own.arenas[m] = memory_of(m), own.seats[m] = m;
    return own;
  }

  // With `product`, the source of a sum is written, or the result of a gather read, in the meeting.
  template <Routine ROUTINE> METHOD void meet(bool product, bool staged, bool routed = false) const {
    constexpr bool GATHERS = ROUTINE == ALLGATHER;
    float *const source = at(staged ? SOURCE_START : WINDOW_START), *const result = at(RESULT_START);
    const auto check = [&](int i) {
      const float wanted = GATHERS ? term(i / PART, i % PART) : total(i + (ROUTINE == REDUCE_SCATTER) * rank * PART);
      if (result[i] != wanted) fail("a wrong result");
    };
    if (stage == 0 && is_first() && (GATHERS || !product))
      for (int i = 0; i < (GATHERS ? PART : WHOLE); ++i) source[i] = term(rank, i);
    if (stage == 2 && is_first())
      for (int i = 0; i < (ROUTINE == REDUCE_SCATTER ? PART : WHOLE); ++i) check(i);
    if (stage != 1) return;

    const Peers group = peers();
    const Meeting<float, ROUTINE, RANKS, 4 * ROW, 2 * ROW, WINDOW_START> meeting = {
        group, (char*)source, (char*)result, 4 * WHOLE, 4 * PART, PART_ROWS, BAND, 2, 2, product ? RANKS * PART_ROWS : 0};
    const uint32 warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    const uint32 courier = (warp - 1) * BLOCKS + blockIdx.x, couriers = BLOCKS * (THREADS / 32 - 1);
    static bool all_rows[RANKS * RANKS * PART_ROWS];
    __builtin_memset(all_rows, 1, sizeof all_rows);
    if (warp && routed) carry_rows(meeting, all_rows, courier, couriers);
    if (warp && !routed) meeting.carry(courier, couriers);
    // Tiles of 6 rows by half a row, so that a piece needs tiles of both blocks.
    for (int tile = blockIdx.x; product && !warp && tile < RANKS * PART_ROWS / 6 * 2; tile += BLOCKS) {
      const int top = tile % (RANKS * PART_ROWS / 6) * 6, left = tile / (RANKS * PART_ROWS / 6) * ROW / 2;
      if (GATHERS) meeting.wait_for_rows(top, top + 6, 4 * left);
      for (int n = lane; n < 6 * ROW / 2; n += 32) {
        const int i = (top + n / (ROW / 2)) * ROW + left + n % (ROW / 2);
        if (GATHERS) check(i);
        else source[i] = term(rank, i);
      }
      __syncwarp();
      if (!GATHERS) meeting.offer(top, top + 6, 4 * left, 4 * left + 2 * ROW);
    }
    meeting.leave(BLOCKS * THREADS / 32);
  }

  METHOD void shoot() const {
    const int count = 16 * 4 * (10 - 3 * (round % 2));
    float *const source = at(SOURCE_START), *const result = at(RESULT_START);
    if (stage == 0 && is_first())
      for (int i = 0; i < count; ++i) source[i] = term(rank, i);
    if (stage != 1) return;
    all_reduce<float, Sum, RANKS, true>(peers(), (char*)source, (char*)result, 4 * count, BLOCKS);
    for (int i = count - 1 - threadIdx.x; i >= 0; i -= THREADS)
      if (result[i] != total(i)) fail("a wrong result");
  }
};

bool run_kernel(const char* name, int rank, int number) {
  const Scene scene = {rank, number / 3, number % 3};
  const auto has = [&](const char* word) { return __builtin_strstr(name, word) != nullptr; };
  if (scene.round == (has("one shot") ? 8 : 3)) return false;
  if (has("one shot")) scene.shoot();
  if (has("allgather")) scene.meet<ALLGATHER>(has("product"), has("staged"), has("routed"));
  if (has("reduce_scatter")) scene.meet<REDUCE_SCATTER>(has("product"), has("staged"), has("routed"));
  if (has("allreduce")) scene.meet<ALLREDUCE>(has("product"), has("staged"));
  return true;
}
