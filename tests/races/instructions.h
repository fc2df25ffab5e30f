// The instructions of peers.cuh and mailbox.cuh, for machine.cpp. Each takes its order and its scope
// from the PTX in the header, which is given as the macro PTX_ and its name.
const char* option(const char* name, const char* otherwise);
unsigned long long strong(const char* ptx, void* address, int bytes, unsigned long long operand = 0);
void fence(const char* ptx);
void pause_thread();
char* memory_of(int rank);

#define PTX(name) option(#name, PTX_##name)
#define KEPT(line) !option(line, nullptr)

DEVICE unsigned long long clock_ns() { return 0; }
DEVICE unsigned long long reserve(unsigned long long*, unsigned long long, unsigned long long) { return 0; }
DEVICE void __threadfence() { fence("fence.sc.gpu"); }
DEVICE void pause() { pause_thread(); }
DEVICE void prefetch_bytes(const char*, int) {}
DEVICE void give_up() { fail("the job was aborted"); }

DEVICE void release_to_peers() { fence(PTX(release_to_peers)); }
DEVICE void set_flag(unsigned long long* flag, unsigned long long value) { strong(PTX(set_flag), flag, 8, value); }
DEVICE unsigned long long acquire_flag(const unsigned long long* flag) { return strong(PTX(acquire_flag), (void*)flag, 8); }
DEVICE unsigned count_up(unsigned* counter, unsigned amount) { return strong(PTX(count_up), counter, 4, amount); }
DEVICE void release_count(unsigned* counter) { strong(PTX(release_count), counter, 4, 1); }
DEVICE unsigned acquire_count(const unsigned* counter) { return strong(PTX(acquire_count), (void*)counter, 4); }

// It must be ordered like an ordinary load, or it could give old data.
DEVICE void load_from_peer(unsigned (&words)[4], const void* from, bool wanted = true) {
  for (int i = 0; wanted && i < 4; ++i) words[i] = ((const volatile unsigned*)from)[i];
}

struct alignas(16) Letter { unsigned long long words[2]; };
DEVICE void send(Letter* to, Letter letter) {
  for (int i = 0; i < 2; ++i) strong(PTX(send), &to->words[i], 8, letter.words[i]);
}
DEVICE Letter look_at(const Letter* from) {
  return {strong(PTX(look_at), (void*)&from->words[0], 8), strong(PTX(look_at), (void*)&from->words[1], 8)};
}
