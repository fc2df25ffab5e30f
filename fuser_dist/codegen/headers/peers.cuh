// What a kernel knows of the other ranks of its group, and how it waits for them.
// tests/emulation/peers.h has a host twin of each instruction.

// `PeerWords` of peers.py.
struct Peers {
  char* arenas[8];
  int64 seats[8], me;
  const uint32* abort;
  int64 mirrored, latency_ns, bytes_per_us, late_ns;
};

#ifndef FUSER_HOST
DEVICE uint64 clock_ns() {
  uint64 nanoseconds;
  asm volatile("mov.u64 %0, %globaltimer;" : "=l"(nanoseconds)::"memory");
  return nanoseconds;
}

DEVICE void pause() { __nanosleep(100); }
DEVICE void give_up() { __trap(); }

// Between GPUs. A flag follows `release_to_peers`, and is read by `acquire_flag`.
DEVICE void release_to_peers() { asm volatile("fence.acq_rel.sys;" ::: "memory"); }
DEVICE void set_flag(uint64* flag, uint64 value) {
  asm volatile("st.relaxed.sys.global.u64 [%0], %1;" ::"l"(flag), "l"(value) : "memory");
}
DEVICE uint64 acquire_flag(const uint64* flag) {
  uint64 value;
  asm volatile("ld.acquire.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(flag) : "memory");
  return value;
}

// Past the L1 cache, which may hold what the same address had in an earlier meeting.
DEVICE void load_from_peer(uint32 (&words)[4], const void* from, bool wanted = true) {
  asm volatile("{.reg .pred p; setp.ne.u32 p, %5, 0; @p ld.relaxed.sys.global.v4.u32 {%0, %1, %2, %3}, [%4];}"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3]) : "l"(from), "r"(uint32(wanted)) : "memory");
}

// Between the blocks of one GPU. `count_up` releases and acquires, and gives the new count.
DEVICE uint32 count_up(uint32* counter, uint32 amount) {
  uint32 before;
  asm volatile("atom.acq_rel.gpu.global.add.u32 %0, [%1], %2;" : "=r"(before) : "l"(counter), "r"(amount) : "memory");
  return before + amount;
}
DEVICE void release_count(uint32* counter) {
  asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(counter) : "memory");
}
DEVICE uint32 acquire_count(const uint32* counter) {
  uint32 value;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(counter) : "memory");
  return value;
}

// Takes `length` of a clock's time, from `earliest` on or after what others took. Gives its end.
DEVICE uint64 reserve(uint64* clock, uint64 earliest, uint64 length) {
  atomicMax(clock, earliest);
  return atomicAdd(clock, length) + length;
}
#endif

// The abort word lies in the host's memory, so it is read seldom. A kernel that went on after it
// would hand wrong data to ranks that are still healthy.
template <typename Condition> DEVICE void wait_until(const Peers& peers, Condition holds) {
  for (uint32 polls = 1; !holds(); ++polls) {
    if (polls % 4096 == 0 && *(const volatile uint32*)peers.abort) give_up();
    pause();
  }
}
