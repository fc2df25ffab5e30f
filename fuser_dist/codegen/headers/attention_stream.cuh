// What the loader of an attention kernel hands to its teams, and in which order.
//
// A block takes *items* in turn. An item is a tile of rows, which stay in shared memory, and the
// *steps* that the mask leaves it. Each step brings a tile of columns from two tensors: the *first*
// has the size of a key, and the *second* that of a value.

// `steps` is negative once no work is left. Several `part`s may share the steps of one tile of rows.
struct Item { int batch, key_head, member, row, part, steps; };
struct Step { int column, member; bool is_masked; };

// What backward needs of each query's row of the softmax. `offset` leaves the logarithm of a weight
// when it is taken from a score. A bias may be so large that the logarithm of the total is kept apart.
template <bool HAS_BIAS> struct alignas(8) RowOfSoftmax { float offset, centre; };
template <> struct alignas(16) RowOfSoftmax<true> { float offset, centre, log2_total, unused; };

// Items come in sections of a few key heads, whose columns stay in the L2 cache. Within a section,
// the longest come first. With a `counter`, whichever block is free takes the next item, so one that
// had to wait for a transfer's multiprocessor holds nothing up.
struct Schedule { int parts, section; int* counter; const int* ranking; };

template <typename Plan> struct Stream {
  typedef typename Plan::Tiles Tiles;
  typedef RowOfSoftmax<Plan::HAS_BIAS> Softmax;
  static constexpr int ROWS = Plan::ROWS, COLUMNS = Plan::COLUMNS, STAGES = Plan::STAGES, TEAMS = ROWS / 64;
  static constexpr int KEY_BYTES = (Plan::KEY_SIZE + 63) / 64 * SLAB_ROW_BYTES, VALUE_BYTES = (Plan::VALUE_SIZE + 63) / 64 * SLAB_ROW_BYTES;
  static constexpr int KEPT_BYTES = ROWS * (KEY_BYTES + (Plan::KEEPS_BOTH ? VALUE_BYTES : 0));

  // A ring of buffers, each with its barriers. Every thread has its own position in it.
  template <int COUNT> struct Channel {
    struct Barriers { Barrier filled[COUNT], emptied[COUNT]; };
    Ring<COUNT> ring;

    DEVICE void start(Barriers& own, int arrivals) {
      for (int i = 0; i < COUNT; ++i) init_barrier(own.filled + i, arrivals), init_barrier(own.emptied + i, 4 * TEAMS);
    }
    METHOD Barrier* claim(Barriers& own) const { return Tiles::await(own.emptied + ring.stage, ring.parity ^ 1), own.filled + ring.stage; }
    METHOD int receive(Barriers& own) const { return Tiles::await(own.filled + ring.stage, ring.parity), ring.stage; }
    METHOD void release(Barriers& own) { arrive_as_warp(own.emptied + ring.stage), ring.advance(); }
  };

  struct Shared {
    char kept[Plan::KEPT_STAGES][KEPT_BYTES], firsts[STAGES][COLUMNS * KEY_BYTES], seconds[STAGES][COLUMNS * VALUE_BYTES];
    Softmax softmaxes[STAGES][Plan::TRANSPOSED ? COLUMNS : 2];
    typename Channel<2>::Barriers item_barriers;
    typename Channel<Plan::KEPT_STAGES>::Barriers kept_barriers;
    typename Channel<STAGES>::Barriers first_barriers, second_barriers;
    Item items[2];
    struct alignas(8) { int column_and_flag, member; } steps[STAGES];
  };
  static_assert(sizeof(Shared) <= Plan::SHARED_BYTES);

  Channel<2> items;
  Channel<Plan::KEPT_STAGES> kept;
  Channel<STAGES> firsts, seconds;

  DEVICE Shared& shared() { return *(Shared*)shared_memory(); }
  DEVICE int team() { return uniform(threadIdx.x / 128); }  // the loader's is the last

  DEVICE void start() {
    if (threadIdx.x == 0) {
      Channel<2>::start(shared().item_barriers, 1);
      Channel<Plan::KEPT_STAGES>::start(shared().kept_barriers, Tiles::LOAD_ARRIVALS);
      Channel<STAGES>::start(shared().first_barriers, Tiles::LOAD_ARRIVALS);
      Channel<STAGES>::start(shared().second_barriers, Tiles::LOAD_ARRIVALS);
    }
    __syncthreads();
  }

  // The loader's side.

  struct Sources {
    typename Tiles::Source kept_first, kept_second, results, first, second;
    Heads<const Softmax> softmaxes;
  };

  DEVICE uint32 members_of(const Sizes& sizes) { return Plan::TRANSPOSED ? 1 : (sizes.group + Plan::HEADS - 1) / Plan::HEADS; }

  DEVICE Item item_at(uint32 number, const Grid<Plan>& grid, const Schedule& schedule) {
    const uint32 members = members_of(grid.sizes), tiles = grid.row_tiles(), of_head = members * schedule.parts;
    const uint32 first = number / (schedule.section * of_head * tiles) * schedule.section, inside = number - first * of_head * tiles;
    const uint32 heads = Min::of<uint32>(schedule.section, grid.sizes.batch * grid.sizes.key_heads - first);
    const uint32 place = inside / (heads * of_head), head = first + inside % (heads * of_head) / of_head;
    const int batch = head / grid.sizes.key_heads, key_head = head % grid.sizes.key_heads;
    // Without a ranking, the order is the one that suits a causal mask.
    const int tile = schedule.ranking ? schedule.ranking[grid.surveyed(batch, key_head, place)] : Plan::TRANSPOSED ? place : tiles - 1 - place;
    return {batch, key_head, int(inside % of_head % members) * Plan::HEADS, tile * Grid<Plan>::POSITIONS, int(inside % of_head / members), 0};
  }

  METHOD void post(const Item& item) {
    Barrier* const barrier = items.claim(shared().item_barriers);
    if (threadIdx.x % 32 == 0) shared().items[items.ring.stage] = item, arrive(barrier);
    items.ring.advance();
  }

  METHOD void load_rows(const Sources& from, const Item& item, int head) {
    Barrier* const barrier = kept.claim(shared().kept_barriers);
    char* const to = shared().kept[kept.ring.stage];
    Tiles::open_loads(barrier, KEPT_BYTES);
    Tiles::template load<ROWS, Plan::KEY_SIZE, Plan::HEADS>(to, from.kept_first, barrier, item.batch, head, item.row);
    if constexpr (Plan::KEEPS_BOTH)
      Tiles::template load<ROWS, Plan::VALUE_SIZE, Plan::HEADS>(to + ROWS * KEY_BYTES, from.kept_second, barrier, item.batch, head, item.row);
    Tiles::close_loads(barrier), kept.ring.advance();
  }

  METHOD void load_firsts(const Sources& from, int batch, int head, const Step& step) {
    constexpr int SOFTMAX_BYTES = Plan::TRANSPOSED ? COLUMNS * sizeof(Softmax) : 0;
    Barrier* const barrier = firsts.claim(shared().first_barriers);
    const int stage = firsts.ring.stage;
    if (threadIdx.x % 32 == 0) shared().steps[stage] = {step.column + step.is_masked, step.member};
    Tiles::open_loads(barrier, COLUMNS * KEY_BYTES + SOFTMAX_BYTES);
    Tiles::template load<COLUMNS, Plan::KEY_SIZE, 1, Plan::READS_ONCE>(shared().firsts[stage], from.first, barrier, batch, head, step.column);
    if constexpr (Plan::TRANSPOSED)
      Tiles::template load_plain<SOFTMAX_BYTES>(shared().softmaxes[stage], from.softmaxes.row(batch, head, step.column), barrier);
    Tiles::close_loads(barrier), firsts.ring.advance();
  }

  METHOD void load_seconds(const Sources& from, int batch, int head, int column) {
    Barrier* const barrier = seconds.claim(shared().second_barriers);
    Tiles::open_loads(barrier, COLUMNS * VALUE_BYTES);
    Tiles::template load<COLUMNS, Plan::VALUE_SIZE, 1, Plan::READS_ONCE>(shared().seconds[seconds.ring.stage], from.second, barrier, batch, head, column);
    Tiles::close_loads(barrier), seconds.ring.advance();
  }

  // All that the loader's warp does. `kept_of(batch, key head, row tile, word)` gives a `Kept`.
  template <typename KeptOf> METHOD void load(const Sources& from, const Grid<Plan>& grid, const Schedule& schedule, KeptOf kept_of) {
    const uint32 count = grid.sizes.batch * grid.sizes.key_heads * members_of(grid.sizes) * schedule.parts * grid.row_tiles();
    Tiles::prepare(from.first), Tiles::prepare(from.kept_first), Tiles::prepare(from.second);
    for (uint32 number = blockIdx.x;; number += gridDim.x) {
      if (schedule.counter && threadIdx.x % 32 == 0) number = atomicAdd(schedule.counter, 1);
      if ((number = uniform(number)) >= count) break;
      load_item(from, grid, item_at(number, grid, schedule), schedule.parts, kept_of);
    }
    post({0, 0, 0, 0, 0, -1});
    Tiles::finish_loads();
  }

  template <typename KeptOf> METHOD void load_item(const Sources& from, const Grid<Plan>& grid, Item item, uint32 parts, KeptOf kept_of) {
    const int tile = item.row / Grid<Plan>::POSITIONS, group = grid.sizes.group, members = Plan::TRANSPOSED ? group : 1;
    uint32 all_steps = 0;
    int word = 0;  // the first with a step
#pragma unroll 1
    for (int at = 0; at < grid.words(); ++at) {
      if (!all_steps) word = at;
      all_steps += __popc(kept_of(item.batch, item.key_head, tile, at).some) * members;
    }
    int left = all_steps, skipped = 0;
    if constexpr (Plan::IN_PARTS) {
      const uint32 share = (all_steps + parts - 1) / parts;
      skipped = Min::of(item.part * share, all_steps), left = Min::of(share, all_steps - skipped);
    }
    item.steps = left;
    post(item);

    // While the teams finish the item before, what they will wait for comes as far as the L2 cache.
    const int own_head = Plan::TRANSPOSED ? item.key_head : item.key_head * group + item.member;
    if constexpr (Plan::KEEPS_BOTH && !Plan::TRANSPOSED) Tiles::template prefetch<Plan::VALUE_SIZE>(from.results, item.batch, own_head, item.row);
    if (Plan::HEADS == 1 && left) {
      Tiles::template prefetch<Plan::KEY_SIZE>(from.kept_first, item.batch, own_head, item.row);
      if constexpr (Plan::KEEPS_BOTH) Tiles::template prefetch<Plan::VALUE_SIZE>(from.kept_second, item.batch, own_head, item.row);
    }

    // The first columns go ahead of the rows, whose buffer the item before may still be using.
    for (bool has_rows = false; left; ++word) {
      const Kept own = kept_of(item.batch, item.key_head, tile, word);
      if (skipped >= __popc(own.some) * members) {
        skipped -= __popc(own.some) * members;
        continue;
      }
      for (uint32 open = own.some; open && left; open &= open - 1) {
#pragma unroll 1
        for (int member = 0; member < members && left; ++member) {
          if (Plan::IN_PARTS && skipped && skipped--) continue;
          const int bit = __ffs(open) - 1, column = (word * 32 + bit) * COLUMNS;
          const int head = Plan::TRANSPOSED ? item.key_head * group + member : item.key_head;
          load_firsts(from, item.batch, head, {column, member, !(own.all >> bit & 1)});
          if (!has_rows) load_rows(from, item, own_head);
          load_seconds(from, item.batch, head, column);
          has_rows = true, --left;
        }
      }
    }
  }

  // The teams' side.

  METHOD bool next(Item& item) {
    item = shared().items[items.receive(shared().item_barriers)];
    item.steps = uniform(item.steps);
    items.release(shared().item_barriers);
    return item.steps >= 0;
  }

  // Ends each item. Only some lanes store, and without this the assembler takes the whole loop for
  // divergent: it then keeps the products' operands out of its uniform registers.
  DEVICE void rejoin() { __syncwarp(); }

  // The team's first row in the first of the kept tensors. That in the second is ROWS * KEY_BYTES on.
  METHOD const char* receive_rows(int team) const { return shared().kept[kept.receive(shared().kept_barriers)] + team * 64 * SLAB_ROW_BYTES; }
  METHOD const char* receive_firsts() const { return shared().firsts[firsts.receive(shared().first_barriers)]; }
  METHOD const char* receive_seconds() const { return shared().seconds[seconds.receive(shared().second_barriers)]; }
  METHOD void release_rows() { kept.release(shared().kept_barriers); }
  METHOD void release_firsts() { firsts.release(shared().first_barriers); }
  METHOD void release_seconds() { seconds.release(shared().second_barriers); }

  // The assembler would move a wait for products ahead of the arithmetic that should hide them, but
  // not across a loop. This wait for the seconds in hand is one, and returns at once.
  METHOD void keep_order() const { receive_seconds(); }

  // These come with the firsts.
  METHOD const Softmax* softmaxes() const { return shared().softmaxes[firsts.ring.stage]; }
  METHOD Step step() const {
    const auto own = shared().steps[firsts.ring.stage];
    return {own.column_and_flag & ~1, own.member, bool(uniform(own.column_and_flag) & 1)};
  }
};
