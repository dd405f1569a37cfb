// How a team walks along a row. Each thread starts several loads before it uses the first.
#pragma once

#include "team.cuh"

// Calls visit(index, load(index)) for each index below `count` and outside [skip_from, skip_to).
template <class Load, class Visit>
__device__ void for_each_element(const Team& team, int count, int skip_from, int skip_to, Load load, Visit visit) {
  constexpr int IN_FLIGHT = 4;
  const int skipped = skip_to - skip_from;
  auto index = [&](int turn) { return turn < skip_from ? turn : turn + skipped; };
#pragma unroll 1
  for (int next = team.rank; next < count - skipped; next += IN_FLIGHT * team.size) {
    decltype(load(0)) loaded[IN_FLIGHT] = {};
#pragma unroll
    for (int k = 0, turn = next; k < IN_FLIGHT; k++, turn += team.size) {
      if (turn < count - skipped) loaded[k] = load(index(turn));
    }
    // A queue, since unrolling would copy `visit`, and an index that varies would put `loaded` in memory.
#pragma unroll 1
    for (int k = 0, turn = next; k < IN_FLIGHT && turn < count - skipped; k++, turn += team.size) {
      visit(index(turn), loaded[0]);
#pragma unroll
      for (int later = 1; later < IN_FLIGHT; later++) loaded[later - 1] = loaded[later];
    }
  }
}

// How many bytes an address lies past a multiple of `unit`.
__device__ inline int skew_of(const void* address, int unit = 16) {
  return reinterpret_cast<unsigned long long>(address) % unit;
}

// The 16 bytes that start `skew` bytes into `low` and go on in `high`.
__device__ inline uint4 straddling(uint4 low, uint4 high, int skew) {
  unsigned w[8] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
  for (int k = 0; k < 6; k++) w[k] = skew & 8 ? w[k + 2] : w[k];
#pragma unroll
  for (int k = 0; k < 5; k++) w[k] = skew & 4 ? w[k + 1] : w[k];
#pragma unroll
  for (int k = 0; k < 4; k++) w[k] = __funnelshift_r(w[k], w[k + 1], skew % 4 * 8);
  return {w[0], w[1], w[2], w[3]};
}

// Where the packs that start at `begin` must end, if no load may reach `limit`. Loads also reach up to a
// pack before `begin`.
template <class T>
__device__ int end_of_packs(int begin, int limit) {
  return begin + max(0, limit - PACK<T> - begin) / PACK<T> * PACK<T>;
}

enum Direction { FORWARDS, BACKWARDS };

// Calls visit(index, pack) for `count` packs from `first` on, which is aligned.
template <Direction direction = FORWARDS, int IN_FLIGHT = 4, class Load, class Visit>
__device__ void for_each_aligned_pack(const Team& team, const void* first, int count, Load load, Visit visit) {
  const uint4* packs = static_cast<const uint4*>(first);
  auto index = [&](int turn) { return direction == BACKWARDS ? count - 1 - turn : turn; };
  // Each load is for a later round of the loop. The compiler moves loads for the same round down to their use.
  decltype(load(packs)) loaded[IN_FLIGHT] = {};
  auto start_load = [&](int k, int turn) {
    if (turn < count) loaded[k] = load(packs + index(turn));
  };
#pragma unroll
  for (int k = 0; k < IN_FLIGHT; k++) start_load(k, team.rank + k * team.size);
#pragma unroll 1
  for (int turn = team.rank;;) {
#pragma unroll
    for (int k = 0; k < IN_FLIGHT; k++, turn += team.size) {
      if (turn >= count) return;
      visit(index(turn), loaded[k]);
      start_load(k, turn + IN_FLIGHT * team.size);
    }
  }
}

// Calls visit(index, pack, aligned) for `count` packs from `first` on, where `aligned` is the 16 aligned bytes
// in which the pack starts. A pack that is not aligned is cut from two aligned loads, of which the second
// comes from L1. So a thread gets the same elements wherever the row lies, and sums round the same way.
template <class Load, class Visit>
__device__ void for_each_pack(const Team& team, const void* first, int count, Load load, Visit visit) {
  struct Pair { uint4 low, high; };
  if (const int skew = skew_of(first)) {
    for_each_aligned_pack<FORWARDS, 3>(
        team, static_cast<const char*>(first) - skew, count,
        [&](const uint4* source) { return Pair{load(source), load(source + 1)}; },
        [&](int index, Pair pair) { visit(index, straddling(pair.low, pair.high, skew), pair.low); });
  } else {
    for_each_aligned_pack(team, first, count, load, [&](int index, uint4 words) { visit(index, words, words); });
  }
}

struct PlainLoad {
  __device__ uint4 operator()(const uint4* source) const { return *source; }
};

// For bytes that will not be read again, which the caches then evict first.
struct LastLoad {
  __device__ uint4 operator()(const uint4* source) const { return __ldcs(source); }
};
