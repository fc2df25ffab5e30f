// The host twin of peers.cuh. Clusters are then processes, which share memory and run at once.
// Accesses are as strong as the host makes them, so a missing fence goes unnoticed.
#define __grid_constant__

unsigned long long clock_ns();
void pause_fiber();

DEVICE void pause() { pause_fiber(); }
DEVICE void give_up() { fail("the job was aborted"); }
DEVICE void __threadfence() { __atomic_thread_fence(__ATOMIC_SEQ_CST); }
DEVICE void release_to_peers() { __threadfence(); }
DEVICE void set_flag(unsigned long long* flag, unsigned long long value) { __atomic_store_n(flag, value, __ATOMIC_SEQ_CST); }
DEVICE unsigned long long acquire_flag(const unsigned long long* flag) { return __atomic_load_n(flag, __ATOMIC_SEQ_CST); }
DEVICE void load_from_peer(unsigned (&words)[4], const void* from, bool wanted = true) {
  if (wanted) expect_aligned(from, 16), __builtin_memcpy(words, from, 16);
}
DEVICE unsigned count_up(unsigned* counter, unsigned amount) { return __atomic_add_fetch(counter, amount, __ATOMIC_SEQ_CST); }
DEVICE void release_count(unsigned* counter) { count_up(counter, 1); }
DEVICE unsigned acquire_count(const unsigned* counter) { return __atomic_load_n(counter, __ATOMIC_SEQ_CST); }

// Those of mailbox.cuh.
struct alignas(16) Letter { unsigned long long words[2]; };
DEVICE void send(Letter* to, Letter letter) { set_flag(to->words + 1, letter.words[1]), set_flag(to->words, letter.words[0]); }
DEVICE void prefetch_bytes(const char* from, int nbytes) {
  expect_aligned(from, 16), expect_aligned(from + nbytes, 16);
  [[maybe_unused]] volatile char ends[] = {from[0], from[nbytes - 1]};
}
DEVICE Letter look_at(const Letter* from) { return {acquire_flag(from->words), acquire_flag(from->words + 1)}; }

DEVICE unsigned long long reserve(unsigned long long* clock, unsigned long long earliest, unsigned long long length) {
  unsigned long long seen = acquire_flag(clock), end;
  do end = (seen > earliest ? seen : earliest) + length;
  while (!__atomic_compare_exchange_n(clock, &seen, end, false, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST));
  return end;
}
