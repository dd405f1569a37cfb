// Gather-and-reduce: see `Backend.gather_reduce`. A thread takes one run of columns, down some terms in order.
//
// So that a long segment does not leave the device to a few threads, a first launch reduces its whole chunks,
// counted from its start. Chunks do not overlap, so at most one starts in each window of `chunk` terms, whose
// number is then its place among the partial results. The second launch joins those and the terms that are left.

#include "team.cuh"

template <class T>
struct GatherArguments {
  const T* source;
  Flat out;
  const int64 *rows, *ends, *places;  // `ends` are the running sums of the lengths
  const double *factors, *divisors;
  int64* winners;
  double* partials;
  int64* partial_winners;
  int64 segments, width, chunk;
  int64 windows;  // in the first launch, and 0 in the second
};

// One thread's columns. Only `take` and the winners differ between a sum and a maximum.
template <class T, int N, bool maximum>
struct Columns {
  static constexpr int IN_FLIGHT = 4;

  const GatherArguments<T>& args;
  const int64 column;
  bool is_empty = true;
  Run<double, N> result = {};
  Run<int64, N> winners = {};

  __device__ void take(int k, double term, int64 row) {
    if constexpr (maximum) {
      const bool wins = is_empty || term > result[k] || (term != term && result[k] == result[k]);
      if (wins) result[k] = term, winners[k] = row;
    } else {
      result[k] = is_empty ? term : result[k] + term;  // a single −0 stays as it is
    }
  }

  __device__ void take_terms(int64 begin, int64 end) {
#pragma unroll 1
    for (; begin < end; begin += IN_FLIGHT) {
      int64 rows[IN_FLIGHT];
      Run<T, N> loaded[IN_FLIGHT];
      // The last term stands in for those beyond it, since loads under a condition would wait for one another.
#pragma unroll
      for (int n = 0; n < IN_FLIGHT; n++) rows[n] = args.rows[min(begin + n, end - 1)];
#pragma unroll
      for (int n = 0; n < IN_FLIGHT; n++) loaded[n] = load_run<N>(args.source + rows[n] * args.width + column);
#pragma unroll
      for (int n = 0; n < IN_FLIGHT; n++) {
        if (begin + n >= end) continue;
        const double factor = args.factors ? args.factors[begin + n] : 1;
#pragma unroll
        for (int k = 0; k < N; k++) take(k, __dmul_rn(factor, widen(loaded[n][k])), rows[n]);
        is_empty = false;
      }
    }
  }

  __device__ int64 start_of(int64 segment) const { return segment ? args.ends[segment - 1] : 0; }

  __device__ void reduce_chunk(int64 window) {
    const int64 last = (window + 1) * args.chunk - 1;  // which any chunk that starts in the window has
    int64 segment = 0;
    for (int64 beyond = args.segments; segment < beyond;) {
      const int64 middle = (segment + beyond) / 2;
      if (args.ends[middle] > last) beyond = middle;
      else segment = middle + 1;
    }
    const int64 begin = last - (last - start_of(segment)) % args.chunk, at = window * args.width + column;
    if (segment == args.segments || begin + args.chunk > args.ends[segment]) return;
    take_terms(begin, begin + args.chunk);
#pragma unroll
    for (int k = 0; k < N; k++) {
      args.partials[at + k] = result[k];
      if constexpr (maximum) args.partial_winners[at + k] = winners[k];
    }
  }

  __device__ void reduce_segment(int64 segment) {
    int64 begin = start_of(segment);
    const int64 end = args.ends[segment];
#pragma unroll 1
    for (; begin + args.chunk <= end; begin += args.chunk, is_empty = false) {
      const int64 at = begin / args.chunk * args.width + column;
#pragma unroll
      for (int k = 0; k < N; k++) take(k, args.partials[at + k], maximum ? args.partial_winners[at + k] : 0);
    }
    take_terms(begin, end);

    const int64 at = (args.places ? args.places[segment] : segment) * args.width + column;
    if (args.divisors) {
#pragma unroll
      for (int k = 0; k < N; k++) result[k] /= args.divisors[segment];
    }
    if (!maximum && args.places) {
      const Run<double, N> before = args.out.template read_run<double, N>(at);
#pragma unroll
      for (int k = 0; k < N; k++) result[k] += before[k];
    }
    args.out.write_run(at, result);
    if (maximum && args.winners) {
#pragma unroll
      for (int k = 0; k < N; k++) args.winners[at + k] = is_empty ? -1 : winners[k];
    }
  }
};

template <class T, int N, bool maximum>
__global__ void gather_reduce(const __grid_constant__ GatherArguments<T> args) {
  const int64 runs = args.width / N, number = thread_number() / runs;
  if (number >= (args.windows ? args.windows : args.segments)) return;
  Columns<T, N, maximum> columns{args, thread_number() % runs * N};
  if (args.windows) columns.reduce_chunk(number);
  else columns.reduce_segment(number);
}
