// A meeting that moves only the rows which a mask of [members, all rows] marks.

// This rank's own line of the mask says which rows it fetches. It starts with its own part, so that
// ranks read different members at any time.
template <int RANKS, int ROW_BYTES, typename Meeting>
DEVICE void gather_rows(const Meeting& meeting, const bool* mask, uint32 courier, uint32 couriers, uint64 ready) {
  const uint32 me = meeting.peers.me, part = meeting.part_rows, all = RANKS * part;
  for (uint32 n = courier; n < all; n += couriers) {
    const uint32 row = (n + me * part) % all, member = row / part, start = row % part * ROW_BYTES;
    if (!mask[me * all + row]) continue;
    for (uint32 at = start; at < start + ROW_BYTES; at += PARCEL_RUNS * RUN_BYTES)
      meeting.template copy<RUN_BYTES>(meeting.result + member * meeting.part_bytes, meeting.window(member), at + meeting.lane() * 16,
                                       start + ROW_BYTES, member == me ? 0 : ready, RUN_BYTES);
  }
}

// A row of a member that is not marked for it holds zeros. Each step takes two runs of one row.
template <typename T, int RANKS, int ROW_BYTES, typename Meeting>
DEVICE void sum_rows(const Meeting& meeting, const bool* mask, uint32 courier, uint32 couriers, uint64 ready) {
  constexpr int LANES = 16 / sizeof(T), RUNS = 2, STEPS = (ROW_BYTES + RUNS * RUN_BYTES - 1) / (RUNS * RUN_BYTES);
  const uint32 me = meeting.peers.me, part = meeting.part_rows, lane = meeting.lane();
  for (uint32 n = courier; n < part * STEPS; n += couriers) {
    const uint32 row = n / STEPS, first = n % STEPS * RUNS * RUN_BYTES, column = first + lane * 16;
    const uint32 marked = __ballot_sync(0xffffffffu, lane < RANKS && mask[(lane * RANKS + me) * part + row]);
    Pack<T, LANES> terms[RUNS][RANKS];
#pragma unroll
    for (int i = 0; i < RUNS * RANKS; ++i) {
      const int run = i / RANKS, member = i % RANKS;
      const uint32 at = ((meeting.peers.mirrored ? member : me) * part + row) * ROW_BYTES + column + run * RUN_BYTES;
      load_from_peer(terms[run][member].words, meeting.window(member) + at, marked >> member & 1 && column + run * RUN_BYTES < ROW_BYTES);
    }
    meeting.pace(ready, __popc(marked & ~(1u << me)) * meeting.least(RUNS * RUN_BYTES, ROW_BYTES - first));
#pragma unroll
    for (int run = 0; run < RUNS; ++run) {
      float sums[LANES] = {};
#pragma unroll
      for (int i = 0; i < RANKS * LANES; ++i)
        if (marked >> i / LANES & 1) sums[i % LANES] += terms[run][i / LANES].at(i % LANES);
      if (column + run * RUN_BYTES < ROW_BYTES) store<LANES>((T*)(meeting.result + row * ROW_BYTES + column + run * RUN_BYTES), sums);
    }
  }
}

// As `Meeting::carry`. No product writes the source, so a member's first piece speaks for all.
template <typename T, Routine ROUTINE, int RANKS, int ROW_BYTES, int STRIP_BYTES, int START>
DEVICE void carry_rows(const Meeting<T, ROUTINE, RANKS, ROW_BYTES, STRIP_BYTES, START>& meeting, const bool* mask, uint32 courier, uint32 couriers) {
  const uint64 epoch = meeting.lane() < RANKS ? meeting.epoch(meeting.lane()) : 0;
  meeting.enter(courier, couriers);
  const uint64 ready = meeting.await(OFFERED, meeting.lane() < RANKS, 0, epoch);
  if constexpr (ROUTINE == ALLGATHER) gather_rows<RANKS, ROW_BYTES>(meeting, mask, courier, couriers, ready);
  else sum_rows<T, RANKS, ROW_BYTES>(meeting, mask, courier, couriers, ready);
  meeting.finish(couriers, epoch);
}
