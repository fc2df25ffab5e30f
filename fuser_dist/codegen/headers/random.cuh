// Philox 4x32-10, bit for bit as on the host.
struct Draws {
  uint32 a, b, c, d;

  METHOD uint32 word(int i) const { return i & 2 ? (i & 1 ? d : c) : (i & 1 ? b : a); }
  METHOD int bits24(int i) const { return word(i) >> 8; }
  METHOD int bits16(int i) const { return i & 1 ? word(i >> 1) >> 16 : word(i >> 1) & 0xffff; }
};

DEVICE Draws philox(uint64 seed, uint64 stream, uint64 counter) {
  Draws x = {uint32(counter), uint32(counter >> 32), uint32(stream), 0};
  uint32 low = uint32(seed), high = uint32(seed >> 32);
#pragma unroll
  for (int round = 0; round < 10; ++round, low += 0x9E3779B9u, high += 0xBB67AE85u) {
    const uint64 p = uint64(x.a) * 0xD2511F53u, q = uint64(x.c) * 0xCD9E8D57u;
    x = {uint32(q >> 32) ^ x.b ^ low, uint32(q), uint32(p >> 32) ^ x.d ^ high, uint32(p)};
  }
  return x;
}
