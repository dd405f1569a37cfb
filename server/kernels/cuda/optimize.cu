// The optimizer step and the gradient's norm: see `Backend.optimize` and `Backend.squared_norm`.

#include "team.cuh"

// The elements of a matrix that take part, numbered without gaps.
struct Chosen {
  const int64* rows;  // null for all of them
  int64 width, elements;

  __device__ int64 offset(int64 number) const { return rows ? rows[number / width] * width + number % width : number; }
};

template <class Real>
struct OptimizeArguments {
  Chosen chosen;
  Real *value, *grad, *first, *second, *highest;
  double rate, scale, decay, shrink, first_keep, first_gain, of_grad, of_first;  // as in `Update`
  double second_keep, second_gain, root_scale, eps, second_floor;
};

// NaN stays.
template <class Real>
__device__ Real at_least(Real x, double floor) { return x < Real(floor) ? Real(floor) : x; }

template <class Real>
__device__ void step(const OptimizeArguments<Real>& args, Real& p, Real g, Real& m, Real& v, Real& highest) {
  g *= Real(args.scale);
  if (args.decay) g += Real(args.decay) * p;
  Real change = g;
  if (args.first) {
    m = Real(args.first_keep) * m + Real(args.first_gain) * g;
    change = Real(args.of_first) * m + (args.of_grad ? Real(args.of_grad) * g : 0);
  }
  if (args.second) {
    v = Real(args.second_keep) * at_least(v, args.second_floor) + Real(args.second_gain) * g * g;
    if (!args.highest || v > highest || v != v) highest = v;
    change /= Real(args.root_scale) * sqrt(highest) + Real(args.eps);
  }
  p = Real(args.shrink) * p - Real(args.rate) * change;
}

// A thread takes a run of each array.
template <class Real, int N>
__global__ void optimize(const __grid_constant__ OptimizeArguments<Real> args) {
  if (thread_number() * N >= args.chosen.elements) return;
  const int64 at = args.chosen.offset(thread_number() * N);
  auto load = [&](const Real* array) { return array ? load_run<N>(array + at) : Run<Real, N>{}; };
  auto store = [&](Real* array, Run<Real, N> run) {
    if (array) store_run(array + at, run);
  };
  auto p = load(args.value), m = load(args.first), v = load(args.second);
  auto g = load_run<N>(args.grad + thread_number() * N), highest = load(args.highest);
#pragma unroll
  for (int k = 0; k < N; k++) step(args, p[k], g[k], m[k], v[k], highest[k]);
  store(args.value, p), store(args.first, m), store(args.second, v), store(args.highest, highest);
  if (!args.chosen.rows) store(args.grad, {});
}

// For a `second` with one number for each row. A warp takes a row.
template <class Real>
__global__ void optimize_by_row(const __grid_constant__ OptimizeArguments<Real> args) {
  const Team team(WARP, 1, nullptr);
  const int64 width = args.chosen.width, number = team.number();
  const bool exists = number * width < args.chosen.elements;
  const int64 row = exists && args.chosen.rows ? args.chosen.rows[number] : number;
  Real *grad = args.grad + number * width, *value = args.value + row * width;
  Real v = exists ? at_least(args.second[row], args.second_floor) : 0, sum = 0;
  for (int64 at = team.rank; exists && at < width; at += WARP) {
    const Real g = Real(args.scale) * grad[at];
    sum += g * g;
  }
  v = Real(args.second_keep) * v + Real(args.second_gain) * team.sum(sum) / width;
  if (!exists) return;
  if (team.rank == 0) args.second[row] = v;
  const Real rate = Real(args.rate) / (Real(args.root_scale) * sqrt(v) + Real(args.eps));
  for (int64 at = team.rank; at < width; at += WARP) {
    value[at] = Real(args.shrink) * value[at] - rate * (Real(args.scale) * grad[at]);
    if (!args.chosen.rows) grad[at] = 0;
  }
}

template <class Real>
struct SquaresArguments {
  int64 elements;
  const Real* source;
  double* partials;  // one for each warp
  int64 warps;
};

template <class Real, int N>
__global__ void sum_squares(const __grid_constant__ SquaresArguments<Real> args) {
  const Team team(WARP, 1, nullptr);
  const bool exists = team.number() < args.warps;
  double sum = 0;
  for (int64 number = thread_number() * N; exists && number < args.elements; number += args.warps * WARP * N) {
    const Run<double, N> run = converted<double>(load_run<N>(args.source + number));
#pragma unroll
    for (int k = 0; k < N; k++) sum += run[k] * run[k];
  }
  sum = team.sum(sum);
  if (exists && team.rank == 0) args.partials[team.number()] = sum;
}
