// One rank's side of an all-gather, a reduce-scatter or an all-reduce through peer memory.
// docs/peer-memory.md states the protocol. Warps that move the data are called couriers.
//
// The larger of the transfer's two buffers is a matrix with one part of its rows for each member.
// A piece, which has a flag or a counter, is a band of one part's rows by a strip of the columns.
// A parcel is what one courier moves at once: a few runs of 512 bytes, one below the other.
constexpr int MOST_SEATS = 64, MOST_PIECES = 1024;  // of one part
constexpr int RUN_BYTES = 512, PARCEL_RUNS = 8;
constexpr int TICKS_PER_NS = 256;  // of the emulated link's clock

enum Routine { ALLGATHER, REDUCE_SCATTER, ALLREDUCE };
enum Signal { OFFERED, SUMMED, DONE };

// The start of an arena.
struct Control {
  // Set by the rank in that seat, to the number of its meeting with this one. DONE has one piece.
  uint64 flags[3][MOST_SEATS][MOST_PIECES];
  uint64 met[MOST_SEATS];  // how many meetings with each seat have ended
  // These are zero between kernels.
  uint32 stored[8 * MOST_PIECES];  // the vectors of each piece that the product has written
  uint32 landed[8 * MOST_PIECES];  // the parcels of each piece that are in the result
  uint32 staged, finished, left;   // warps
  // Emulated links: until when the link is busy, and when each member's flags were set.
  uint64 link, stamps[3][8][MOST_PIECES];
};

template <typename T, Routine ROUTINE, int RANKS, int ROW_BYTES, int STRIP_BYTES, int WINDOW_START> struct Meeting {
  static constexpr int STRIPS = (ROW_BYTES + STRIP_BYTES - 1) / STRIP_BYTES, STRIP_RUNS = STRIP_BYTES / RUN_BYTES;
  static constexpr int SUMMED_ROWS = RANKS > 4 ? 1 : RANKS > 2 ? 2 : 4;  // in a parcel that reads all members

  const Peers& peers;
  const char* source;
  char* result;
  uint32 whole_bytes, part_bytes, part_rows, band_rows, bands;
  uint32 lead;          // in a gather, how many bands arrive side by side
  uint32 product_rows;  // that this kernel's product reads of a gather, or writes of a sum

  METHOD Control& control() const { return *(Control*)peers.arenas[peers.me]; }
  METHOD char* window(int member) const { return peers.arenas[member] + WINDOW_START; }
  METHOD uint64 epoch(int member) const { return control().met[peers.seats[member]] + 1; }
  DEVICE uint32 least(uint32 a, uint32 b) { return a < b ? a : b; }
  DEVICE int lane() { return threadIdx.x % 32; }

  // Bands are numbered through all parts.
  METHOD uint32 band_of(uint32 row) const { return row / part_rows * bands + row % part_rows / band_rows; }
  METHOD uint32 rows_within(uint32 band, uint32 first, uint32 end) const {
    const uint32 top = band / bands * part_rows + band % bands * band_rows;
    const uint32 from = top > first ? top : first, to = least(least(top + band_rows, (band / bands + 1) * part_rows), end);
    return to > from ? to - from : 0;
  }
  METHOD uint32 bytes_of(int member) const { return least(part_bytes, whole_bytes - least(whole_bytes, member * part_bytes)); }
  METHOD uint32 copied_parcels() const { return band_rows / PARCEL_RUNS * STRIP_RUNS; }  // of a piece

  // Follows `release_to_peers`. A rank that runs alone gets the flags that it sends: each member is
  // its mirror image, and has a piece ready when this rank has the matching one.
  METHOD void signal(Signal what, int member, uint32 piece) const {
    if (peers.bytes_per_us) control().stamps[what][member][piece] = clock_ns(), __threadfence();
    const int64 seat = peers.seats[peers.mirrored ? member : peers.me];
    set_flag(&((Control*)peers.arenas[member])->flags[what][seat][piece], epoch(member));
  }

  // The lanes that `listen` each wait for the member of their number, whose `epoch` they hold. With
  // emulated links, it gives the earliest time at which any byte that they announce may arrive.
  METHOD uint64 await(Signal what, bool listens, uint32 piece, uint64 epoch) const {
    if (listens) wait_until(peers, [&] { return acquire_flag(&control().flags[what][peers.seats[lane()]][piece]) >= epoch; });
    __syncwarp();
    if (!peers.bytes_per_us) return 0;
    uint64 ready = 0;
    if (listens && lane() != peers.me) {
      const bool is_late = what == OFFERED && lane() == (peers.me + 1) % RANKS;
      ready = *(volatile uint64*)&control().stamps[what][lane()][piece] + peers.latency_ns + is_late * peers.late_ns;
    }
    for (int step = 1; step < 8; step *= 2) {
      const uint64 other = __shfl_xor_sync(0xffffffffu, ready, step);
      ready = other > ready ? other : ready;
    }
    return ready;
  }

  DEVICE void sleep_until(uint64 ticks) {
    while (int64(clock_ns() * TICKS_PER_NS - ticks) < 0) pause();
  }

  // Holds a courier up until an emulated link has brought these bytes. They join its queue once they
  // are `ready`. Only the first lane's arguments count.
  METHOD void pace(uint64 ready, uint32 bytes) const {
    if (ready && lane() == 0) {
      const uint32 length = bytes * (1000 * TICKS_PER_NS) / uint32(peers.bytes_per_us) + 1;
      sleep_until(ready * TICKS_PER_NS);
      sleep_until(reserve(&control().link, ready * TICKS_PER_NS, length));
    }
    __syncwarp();
  }

  // Whether this warp is the last of `count` to come here. It then sees all that the others did.
  DEVICE bool is_last(uint32* counter, uint32 count) {
    __syncwarp();
    const uint32 arrived = __shfl_sync(0xffffffffu, lane() == 0 ? count_up(counter, 1) : 0, 0);
    __syncwarp();
    return arrived == count;
  }

  // Offers all pieces that the product will not, once the source is in the window.
  METHOD void enter(uint32 courier, uint32 couriers) const {
    if (source != window(peers.me)) {
      const uint32 bytes = ROUTINE == ALLGATHER ? part_bytes : whole_bytes;
      constexpr int PARCEL_BYTES = PARCEL_RUNS * RUN_BYTES;
      for (uint32 first = courier * PARCEL_BYTES; first < bytes; first += couriers * PARCEL_BYTES)
        copy<RUN_BYTES>(window(peers.me), source, first + lane() * 16, bytes, 0);
      if (!is_last(&control().staged, couriers)) return;
    } else if (courier) {
      return;
    }
    release_to_peers();
    const uint32 pieces = ROUTINE == ALLGATHER ? 1 : bands * STRIPS;
    for (uint32 i = lane(); i < RANKS * pieces; i += 32) {
      const uint32 member = i % RANKS, piece = i / RANKS;
      if (ROUTINE == ALLGATHER || !rows_within(member * bands + piece / STRIPS, 0, product_rows)) signal(OFFERED, member, piece);
    }
    __syncwarp();
  }

  // One parcel, whose runs are STEP apart. A lane copies from `at` on, and stops before `end`.
  template <int STEP> METHOD void copy(char* to, const char* from, uint32 at, uint32 end, uint64 ready, uint32 run_bytes = 0) const {
    Pack<uint32, 4> runs[PARCEL_RUNS];
    const int count = at < end ? least((end - at + STEP - 1) / STEP, PARCEL_RUNS) : 0;
#pragma unroll
    for (int i = 0; i < PARCEL_RUNS; ++i) load_from_peer(runs[i].words, from + at + i * STEP, i < count);
    pace(ready, count * run_bytes);
#pragma unroll
    for (int i = 0; i < PARCEL_RUNS; ++i)
      if (i < count) *(Pack<uint32, 4>*)(to + at + i * STEP) = runs[i];
  }

  // Parcel `number` of a piece of a member's part, from where that part starts into the result.
  METHOD void fetch(int member, const char* from, uint32 band, uint32 strip, uint32 number, uint64 ready) const {
    const uint32 first = strip * STRIP_BYTES + number % STRIP_RUNS * RUN_BYTES, column = first + lane() * 16;
    const uint32 at = (band * band_rows + number / STRIP_RUNS * PARCEL_RUNS) * ROW_BYTES + column;
    const uint32 sent = member == peers.me ? 0 : least(RUN_BYTES, ROW_BYTES - first);
    copy<ROW_BYTES>(result + member * part_bytes, from, at, column < ROW_BYTES ? bytes_of(member) : 0, ready, sent);
  }

  // The parts come from this rank's own on, so that ranks read different members at any time.
  // `lead` bands come side by side, strip after strip, as the tiles that run at once need them.
  METHOD void gather(uint32 courier, uint32 couriers, uint64 epoch) const {
    const uint32 parcels = copied_parcels(), all = RANKS * bands;
    uint32 heard = 0;    // a bit for each member
    uint64 offered = 0;  // what `await` gave for the member of this lane's number
    for (uint32 n = courier; n < all * STRIPS * parcels; n += couriers) {
      const uint32 top = n / parcels / (lead * STRIPS) * lead, inside = n / parcels - top * STRIPS, height = least(lead, all - top);
      const uint32 band = (top + inside % height + uint32(peers.me) * bands) % all, strip = inside / height, member = band / bands;
      if (!(heard >> member & 1)) {
        // Tiles of this rank's own rows start no sooner than the next member's. If they ran ahead,
        // the others would no longer find their second operand in the L2 cache.
        const uint32 next = member == peers.me ? (member + 1) % RANKS : member;
        const uint64 ready = await(OFFERED, lane() == member || lane() == next, 0, epoch);
        offered = lane() == member ? ready : offered, heard |= 1 << member;
      }
      fetch(member, window(member), band % bands, strip, n % parcels, __shfl_sync(0xffffffffu, offered, member));
      __syncwarp();
      if (product_rows && lane() == 0) release_count(&control().landed[band * STRIPS + strip]);
    }
  }

  // Adds up this rank's part of all windows, in the order of the members and in float32.
  METHOD void sum(uint32 courier, uint32 couriers, uint64 epoch) const {
    constexpr int LANES = 16 / sizeof(T);
    const uint32 parcels = band_rows / SUMMED_ROWS * STRIP_RUNS, me = peers.me, end = bytes_of(me);
    for (uint32 n = courier; n < bands * STRIPS * parcels; n += couriers) {
      const uint32 piece = n / parcels, first = piece % STRIPS * STRIP_BYTES + n % parcels % STRIP_RUNS * RUN_BYTES;
      const uint32 column = first + lane() * 16;
      const uint32 at = (piece / STRIPS * band_rows + n % parcels / STRIP_RUNS * SUMMED_ROWS) * ROW_BYTES + column;
      const int count = column < ROW_BYTES && at < end ? least((end - at + ROW_BYTES - 1) / ROW_BYTES, SUMMED_ROWS) : 0;
      const uint64 ready = await(OFFERED, lane() < RANKS, piece, epoch);
      Pack<T, LANES> terms[SUMMED_ROWS][RANKS];
#pragma unroll
      for (int i = 0; i < SUMMED_ROWS * RANKS; ++i) {
        const int row = i / RANKS, member = i % RANKS;
        const uint32 part = (peers.mirrored ? member : me) * part_bytes;
        load_from_peer(terms[row][member].words, window(member) + (part + at) + row * ROW_BYTES, row < count);
      }
      pace(ready, count * (RANKS - 1) * least(RUN_BYTES, ROW_BYTES - first));
#pragma unroll
      for (int row = 0; row < SUMMED_ROWS; ++row) {
        if (row >= count) break;
        float sums[LANES];
#pragma unroll
        for (int i = 0; i < RANKS * LANES; ++i) {
          const float term = terms[row][i / LANES].at(i % LANES);
          sums[i % LANES] = i < LANES ? term : sums[i % LANES] + term;
        }
        const uint32 own = (ROUTINE == ALLREDUCE ? me * part_bytes : 0) + at + row * ROW_BYTES;
        store<LANES>((T*)(result + own), sums);
        if (ROUTINE == ALLREDUCE) store<LANES>((T*)(window(me) + own), sums);  // no member reads that part's terms
      }
      if (ROUTINE == ALLREDUCE && is_last(&control().landed[piece], parcels)) {
        release_to_peers();
        if (lane() < RANKS) signal(SUMMED, lane(), piece);
      }
    }
  }

  // The second half of an all-reduce: each other member's part, as that member has summed it.
  METHOD void collect(uint32 courier, uint32 couriers, uint64 epoch) const {
    const uint32 parcels = copied_parcels(), me = peers.me;
    for (uint32 n = courier; n < bands * STRIPS * parcels * (RANKS - 1); n += couriers) {
      const uint32 member = (me + 1 + n % (RANKS - 1)) % RANKS, number = n / (RANKS - 1), piece = number / parcels;
      const char* from = window(member) + (peers.mirrored ? me : member) * part_bytes;
      fetch(member, from, piece / STRIPS, piece % STRIPS, number % parcels, await(SUMMED, lane() == member, piece, epoch));
    }
  }

  // All that one of the kernel's couriers does. There are two at least.
  METHOD void carry(uint32 courier, uint32 couriers) const {
    const uint64 own_epoch = lane() < RANKS ? epoch(lane()) : 0;
    enter(courier, couriers);
    if constexpr (ROUTINE == ALLGATHER) gather(courier, couriers, own_epoch);
    else if constexpr (ROUTINE == REDUCE_SCATTER) sum(courier, couriers, own_epoch);
    else if (const uint32 summing = couriers * 2 / 3; courier < summing) sum(courier, summing, own_epoch);
    else collect(courier - summing, couriers - summing, own_epoch);
    finish(couriers, own_epoch);
  }

  // The last courier keeps the kernel alive, and so the window as it is, until all have read it.
  METHOD void finish(uint32 couriers, uint64 own_epoch) const {
    if (!is_last(&control().finished, couriers)) return;
    release_to_peers();
    if (lane() < RANKS) signal(DONE, lane(), 0);
    pace(await(DONE, lane() < RANKS, 0, own_epoch), 0);
  }

  // In the product's loader, before it loads these rows of the strip that starts at byte `column`.
  METHOD void wait_for_rows(uint32 first, uint32 end, uint32 column) const {
    if (first >= end) return;
    for (uint32 band = band_of(first), last = band_of(end - 1); band <= last; ++band)
      wait_until(peers, [&] { return acquire_count(&control().landed[band * STRIPS + column / STRIP_BYTES]) == copied_parcels(); });
  }

  // In one warp, after a barrier with all threads that stored these rows and bytes of the source.
  METHOD void offer(uint32 first, uint32 end, uint32 left, uint32 right) const {
    if (first >= end || left >= right) return;
    const uint32 top = band_of(first), strips = (right - 1) / STRIP_BYTES + 1 - left / STRIP_BYTES;
    for (uint32 i = lane(); i < (band_of(end - 1) + 1 - top) * strips; i += 32) {
      const uint32 band = top + i / strips, strip = left / STRIP_BYTES + i % strips;
      const uint32 start = strip * STRIP_BYTES, stop = least(start + STRIP_BYTES, ROW_BYTES);
      const uint32 vectors = (least(right, stop) - (left > start ? left : start)) / 16 * rows_within(band, first, end);
      if (count_up(&control().stored[band * STRIPS + strip], vectors) < (stop - start) / 16 * rows_within(band, 0, product_rows)) continue;
      release_to_peers();
      signal(OFFERED, band / bands, band % bands * STRIPS + strip);
    }
    __syncwarp();
  }

  // Each of the `warps` that call any of the above calls this last. One readies the next meeting.
  METHOD void leave(uint32 warps) const {
    Control& own = control();
    if (!is_last(&own.left, warps)) return;
    for (uint32 i = lane(); i < RANKS * bands * STRIPS; i += 32) own.stored[i] = own.landed[i] = 0;
    if (lane() < RANKS) ++own.met[peers.seats[lane()]];
    if (lane() == 0) own.link = own.staged = own.finished = own.left = 0;
  }
};
