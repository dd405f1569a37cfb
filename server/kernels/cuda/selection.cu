// The selection of each row's largest logits: see `Backend.keep_largest`. A warp or a block takes a row.

#include "team.cuh"

template <class Real>
struct SelectionArguments {
  const Real* logits;
  Real *scores, *floors;
  int64 *classes, *counts;
  const int64 *ids, *excluded, *ends;
  int64 first, k, rows, width, capacity, is_last, team_size;
};

struct Counts {
  int64 before, total;  // over the members of a lower rank, and over all
};

// Like a reduction, it orders the team's memory accesses.
__device__ inline Counts count_across(const Team& team, int64 own) {
  Counts counts = {0, own};
#pragma unroll
  for (int distance = 1; distance < WARP; distance *= 2) {
    const int64 other = __shfl_xor_sync(0xFFFFFFFF, counts.total, distance);
    counts.before += team.rank & distance ? other : 0, counts.total += other;
  }
  if (!team.spans_warps()) {
    __syncwarp();
    return counts;
  }
  int64* const of_warps = reinterpret_cast<int64*>(team.scratch);
  if (team.rank % WARP == 0) of_warps[team.rank / WARP] = counts.total;
  __syncthreads();
  counts.total = 0;
  for (int warp = 0; warp < team.size / WARP; warp++) {
    counts.before += warp < team.rank / WARP ? of_warps[warp] : 0, counts.total += of_warps[warp];
  }
  __syncthreads();
  return counts;
}

__device__ inline void from_bits(int64 bits, float& x) { x = __uint_as_float(unsigned(bits)); }
__device__ inline void from_bits(int64 bits, double& x) { x = __hiloint2double(int(bits >> 32), int(bits)); }

// One row's candidates. All members of the team have the same `count` and `floor`.
template <class Real>
struct Shortlist {
  const Team& team;
  Real* const scores;
  int64* const classes;
  const int64 k;
  int64 count;
  Real floor;

  // Of the scores above a bound, among which NaN is.
  __device__ int64 count_above(Real bound, bool may_equal) const {
    int own = 0;
    for (int64 at = team.rank; at < count; at += team.size) own += !(may_equal ? scores[at] < bound : scores[at] <= bound);
    return team.sum(int64(own));
  }

  // The k-th largest is found bit by bit, as an unsigned integer that has the order of the floats.
  __device__ void raise_floor() {
    constexpr int DIGITS = 8 * sizeof(Real);
    constexpr unsigned long long SIGN = 1ULL << (DIGITS - 1);
    unsigned long long key = 0;
    floor = -infinity<Real>();
#pragma unroll 1
    for (int digit = DIGITS - 1; digit >= 0; digit--) {
      const unsigned long long trial = key | 1ULL << digit;
      Real bound;
      from_bits(trial & SIGN ? trial ^ SIGN : ~trial, bound);
      if (bound != bound) {  // which lies beyond the infinity of its sign
        if (!(trial & SIGN)) key = trial;
      } else if (const int64 reached = count_above(bound, true); reached >= k) {
        key = trial, floor = bound;
        if (reached == k) return;
      }
    }
  }

  // Moves the k best to the front, in their order.
  __device__ void trim() {
    team.sum(0);  // after which every member sees what the others have added
    raise_floor();
    const bool is_finite = floor < infinity<Real>();
    const int64 most_ties = k - (is_finite ? count_above(floor, false) : 0);
    int64 above = 0, ties = 0;
#pragma unroll 1
    for (int64 at = team.rank; at - team.rank < count; at += team.size) {
      const Real score = at < count ? scores[at] : 0;
      const int64 number = at < count ? classes[at] : 0;
      const bool is_above = at < count && is_finite && !(score <= floor);
      const bool is_tied = at < count && !is_above && !(score < floor);
      const Counts counts = count_across(team, int64(is_tied) << 32 | is_above);
      const int64 ties_before = ties + (counts.before >> 32);
      if (is_above || (is_tied && ties_before < most_ties)) {
        const int64 place = above + unsigned(counts.before) + min(ties_before, most_ties);
        scores[place] = score, classes[place] = number;
      }
      above += unsigned(counts.total), ties += counts.total >> 32;
    }
    count = k;
  }
};

__device__ inline bool is_among(const int64* ordered, int64 low, const int64 end, int64 wanted) {
  for (int64 high = end; low < high;) {
    const int64 middle = (low + high) / 2;
    if (ordered[middle] < wanted) low = middle + 1;
    else high = middle;
  }
  return low < end && ordered[low] == wanted;
}

template <class Real, int N>
__global__ void __launch_bounds__(512, 1) keep_largest(const __grid_constant__ SelectionArguments<Real> args) {
  constexpr int EACH = 16;  // neighbouring logits that a thread takes at a time
  const Team team(args.team_size, 1, shared_memory());
  const int64 row = team.number();
  if (row >= args.rows) return;
  const Real* const logits = args.logits + row * args.width;
  const int64 start = row * args.capacity;
  const int64 low = args.ends && row ? args.ends[row - 1] : 0, high = args.ends ? args.ends[row] : 0;
  Shortlist<Real> list{team, args.scores + start, args.classes + start, args.k, args.counts[row], args.floors[row]};
  auto class_at = [&](int64 column) { return args.ids ? args.ids[row * args.width + column] : args.first + column; };

#pragma unroll 1
  for (int64 column = team.rank * EACH; column - team.rank * EACH < args.width; column += team.size * EACH) {
    unsigned found = 0;  // a bit for each logit that has yet to be added
#pragma unroll
    for (int at = 0; at < EACH; at += N) {
      // The last run stands in for those beyond it, since loads under a condition would wait for one another.
      const Run<Real, N> run = load_run<N>(logits + min(column + at, args.width - N));
#pragma unroll
      for (int k = 0; k < N; k++) found |= unsigned(column + at < args.width && !(run[k] <= list.floor)) << (at + k);
    }
    auto drop_if = [&](auto is_dropped) {
#pragma unroll 1
      for (int at = 0; found >> at; at++) {
        if (found >> at & 1 && is_dropped(column + at)) found ^= 1U << at;
      }
    };
    drop_if([&](int64 at) { return class_at(at) < 0 || is_among(args.excluded, low, high, class_at(at)); });

    while (true) {
      const Counts counts = count_across(team, __popc(found));
      int64 place = list.count + counts.before;
      drop_if([&](int64 at) {
        if (place >= args.capacity) return false;
        list.scores[place] = logits[at], list.classes[place] = class_at(at), place++;
        return true;
      });
      list.count = min(list.count + counts.total, args.capacity);
      if (list.count < args.capacity) break;
      list.trim();
      drop_if([&](int64 at) { return logits[at] <= list.floor; });
    }
  }

  if (args.is_last) {
    if (list.count > args.k) list.trim();
    for (int64 at = list.count + team.rank; at < args.k; at += team.size) {
      list.scores[at] = -infinity<Real>(), list.classes[at] = -1;
    }
  }
  team.sum(0);  // after which every member has read the old count and floor
  if (team.rank == 0) args.counts[row] = list.count, args.floors[row] = list.floor;
}
