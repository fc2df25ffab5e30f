// A small all-reduce in one shot: each member writes its term into a slot of every other's mailbox.
//
// Each 64-bit word holds 4 bytes of data and the number of the exchange, so a word says by itself
// that it has arrived, and no fence is needed. Two ranks count their exchanges, and use the two
// mailboxes in turns. docs/peer-memory.md explains why that is enough.
#ifndef FUSER_HOST
struct alignas(16) Letter { uint64 words[2]; };

DEVICE void send(Letter* to, Letter letter) {
  asm volatile("st.relaxed.sys.global.v2.b64 [%0], {%1, %2};" ::"l"(to), "l"(letter.words[0]), "l"(letter.words[1]) : "memory");
}

DEVICE Letter look_at(const Letter* from) {
  Letter letter;
  asm volatile("ld.relaxed.sys.global.v2.b64 {%0, %1}, [%2];" : "=l"(letter.words[0]), "=l"(letter.words[1]) : "l"(from) : "memory");
  return letter;
}

DEVICE void prefetch_bytes(const char* from, int nbytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(nbytes));
}
#endif

// A parcel is 16 bytes of a term, and takes two letters.
struct alignas(16) Parcel { uint32 words[4]; };

template <int BYTES> DEVICE Parcel read_parcel(const char* from, int left) {
  if (left >= 16 && uint64(from) % 16 == 0) return *(const Parcel*)from;
  Parcel parcel = {};
#pragma unroll
  for (int at = 0; at < 16; at += BYTES)
    if (at < left) parcel.words[at / 4] |= uint32(*(const typename Unsigned<BYTES>::type*)(from + at)) << at % 4 * 8;
  return parcel;
}

template <int BYTES> DEVICE void write_parcel(char* to, int left, Parcel parcel) {
  if (left >= 16 && uint64(to) % 16 == 0) return void(*(Parcel*)to = parcel);
#pragma unroll
  for (int at = 0; at < 16; at += BYTES)
    if (at < left) *(typename Unsigned<BYTES>::type*)(to + at) = parcel.words[at / 4] >> at % 4 * 8;
}

// The first letter of a parcel from `seat`. The second lies SLOT_PARCELS further on.
DEVICE Letter* slot_of(char* arena, int seat, uint32 exchange, int parcel) {
  return (Letter*)(arena + MAILBOXES_START) + (exchange % 2 * SEATS + seat) * 2 * SLOT_PARCELS + parcel;
}

DEVICE void send_parcel(Letter* to, uint32 exchange, Parcel parcel) {
  const uint64 stamp = uint64(exchange) << 32;
  send(to, {stamp | parcel.words[0], stamp | parcel.words[1]});
  send(to + SLOT_PARCELS, {stamp | parcel.words[2], stamp | parcel.words[3]});
}

// Whether all of it has arrived.
DEVICE bool look_for_parcel(const Letter* from, uint32 exchange, Parcel& parcel) {
  const Letter letters[2] = {look_at(from), look_at(from + SLOT_PARCELS)};
  uint32 wrong = 0;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const uint64 word = letters[i / 2].words[i % 2];
    parcel.words[i] = uint32(word), wrong |= uint32(word >> 32) ^ exchange;
  }
  return !wrong;
}

// In the order of the group, so that all members get the same bits.
template <typename T, typename Op, int MEMBERS> DEVICE Parcel combined(const Parcel* terms) {
  typedef Pack<T, 16 / sizeof(T)> Elements;
  typename Elements::Value totals[16 / sizeof(T)];
#pragma unroll
  for (int lane = 0; lane < 16 / sizeof(T); ++lane) {
    totals[lane] = same_bits<Elements>(terms[0]).at(lane);
#pragma unroll
    for (int m = 1; m < MEMBERS; ++m) totals[lane] = Op::of(totals[lane], same_bits<Elements>(terms[m]).at(lane));
  }
  return same_bits<Parcel>(Elements::of(totals));
}

// The memory would stand idle during the wait. So the grid's last blocks, from number `first` on, do
// nothing but fetch what the next kernels read into the L2 cache.
DEVICE void prefetch(const char* from, int nbytes, int first) {
  constexpr int STEP = 8192;
  if (threadIdx.x + threadIdx.y) return;
  for (int at = (blockIdx.x - first) * STEP; at < nbytes; at += (gridDim.x - first) * STEP)
    prefetch_bytes(from + at, Min::of(STEP, nbytes - at));
}

// All threads of the first `blocks` call it, which must fit the GPU at once. `source` may be `result`.
// If the kernel GOES_ON, each thread may read all of `result` afterwards.
template <typename T, typename Op, int MEMBERS, bool GOES_ON>
DEVICE void all_reduce(const Peers& peers, const char* source, char* result, int nbytes, int blocks) {
  constexpr int BYTES = sizeof(T) < 4 ? sizeof(T) : 4;
  const uint64 began = peers.latency_ns ? clock_ns() : 0;
  const int me = peers.me, thread = threadIdx.y * blockDim.x + threadIdx.x;
  const int threads = blockDim.x * blockDim.y, parcels = (nbytes + 15) / 16;
  const int first = blockIdx.x * threads + thread;
  char* const own = peers.arenas[me];
  uint32* const counts = (uint32*)(own + COUNTS_START);  // of the exchanges with each seat
  uint32 exchanges[MEMBERS];
#pragma unroll
  for (int m = 0; m < MEMBERS; ++m) exchanges[m] = counts[peers.seats[m]] + 1;
  // A rank alone gets its own letters back, as if from those to whom it wrote.
  const auto slot_in = [&](int m, int parcel) {
    return slot_of(peers.arenas[m], peers.seats[peers.mirrored ? m : me], exchanges[m], parcel);
  };

#pragma unroll 1
  for (int i = first; i < parcels; i += blocks * threads) {
    const Parcel parcel = read_parcel<BYTES>(source + 16 * i, nbytes - 16 * i);
#pragma unroll
    for (int m = 0; m < MEMBERS; ++m)
      if (m != me) send_parcel(slot_in(m, i), exchanges[m], parcel);
  }
  // The numbers wrap around. So each exchange also stamps one unused parcel, and none gets that old.
#pragma unroll
  for (int m = 0; m < MEMBERS; ++m)
    if (const int i = exchanges[m] / 2 % SLOT_PARCELS; first == 0 && m != me && i >= parcels)
      send_parcel(slot_in(m, i), exchanges[m], {});

#pragma unroll 1
  for (int i = first; i < parcels; i += blocks * threads) {
    const Parcel mine = read_parcel<BYTES>(source + 16 * i, nbytes - 16 * i);
    if (peers.latency_ns) {  // an emulated link delivers the parcels in order
      const float sending = 32e3f * (i + 1) * (MEMBERS - 1) / peers.bytes_per_us;
      const uint64 arrival = began + peers.latency_ns + peers.late_ns + uint32(sending) + 1;
      while (clock_ns() < arrival) {}
    }
    Parcel terms[MEMBERS];
    wait_until(peers, [&] {
      bool has_all = true;
#pragma unroll
      for (int m = 0; m < MEMBERS; ++m)  // its own slot too, so that no branch parts the loads
        has_all &= look_for_parcel(slot_of(own, peers.seats[m], exchanges[m], i), exchanges[m], terms[m]) | (m == me);
      return has_all;
    });
#pragma unroll
    for (int m = 0; m < MEMBERS; ++m)
      if (m == me) terms[m] = mine;
    const Parcel total = combined<T, Op, MEMBERS>(terms);
    write_parcel<BYTES>(result + 16 * i, nbytes - 16 * i, peers.mirrored ? mine : total);
  }

  // The last block counts the exchange. The count of the rank's own seat lets the others go on.
  __syncthreads();
  if (thread == 0) {
    uint32* const gate = counts + peers.seats[me];
    uint32 opened = 0;
#pragma unroll
    for (int m = 0; m < MEMBERS; ++m)
      if (m == me) opened = exchanges[m];
    if (blocks == 1 || count_up(&counts[SEATS], 1) == blocks) {
      counts[SEATS] = 0;
#pragma unroll
      for (int m = 0; m < MEMBERS; ++m)
        if (m != me) counts[peers.seats[m]] = exchanges[m];
      if (GOES_ON && blocks > 1) release_count(gate);
    } else if (GOES_ON) {
      wait_until(peers, [&] { return acquire_count(gate) == opened; });
    }
  }
  if (GOES_ON && blocks > 1) __syncthreads();
}
