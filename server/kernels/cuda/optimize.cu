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
  double second_keep, second_gain, root_scale, eps;
};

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
    v = Real(args.second_keep) * v + Real(args.second_gain) * g * g;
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
  auto p = load(args.value), g = load(args.grad), m = load(args.first), v = load(args.second);
  auto highest = load(args.highest);
#pragma unroll
  for (int k = 0; k < N; k++) step(args, p[k], g[k], m[k], v[k], highest[k]);
  store(args.value, p), store(args.grad, {}), store(args.first, m), store(args.second, v), store(args.highest, highest);
}

template <class Real>
struct SquaresArguments {
  Chosen chosen;
  const Real* source;
  double* partials;  // one for each warp
  int64 warps;
};

template <class Real, int N>
__global__ void sum_squares(const __grid_constant__ SquaresArguments<Real> args) {
  const Team team(WARP, 1, nullptr);
  const bool exists = team.number() < args.warps;
  double sum = 0;
  for (int64 number = thread_number() * N; exists && number < args.chosen.elements; number += args.warps * WARP * N) {
    const Run<double, N> run = converted<double>(load_run<N>(args.source + args.chosen.offset(number)));
#pragma unroll
    for (int k = 0; k < N; k++) sum += run[k] * run[k];
  }
  sum = team.sum(sum);
  if (exists && team.rank == 0) args.partials[team.number()] = sum;
}
