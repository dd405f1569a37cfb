// The softmax over a tile of classes: see `Backend.softmax_terms` and `Backend.softmax_gradient`.

#include "sweeps.cuh"

template <class Real>
struct Tile {
  const Real* logits;
  Flat out;
  const int64* labels;
  int64 first, rows, classes;
};

template <class Real>
struct TermsArguments : Tile<Real> {
  Real *max_logit, *target_logit, *sum_exp_row;
  double* sum_exp;
  int64 width, team_size;
};

// A team takes a row, which it reads for its max and then, from L2, for its terms.
template <class Real, int N>
__global__ void __launch_bounds__(512, 1) softmax_terms(const __grid_constant__ TermsArguments<Real> args) {
  const Team team(args.team_size, 1, shared_memory());
  const int64 row = team.number(), start = row * args.classes;
  const bool exists = row < args.rows, leads = exists && team.rank == 0;
  auto for_each_run = [&](auto visit) {
    auto load = [&](int run) { return load_run<N>(args.logits + start + int64(run) * N); };
    for_each_element(team, exists ? args.classes / N : 0, 0, 0, load, visit);
  };

  // The reduction parts these reads from the writes that may lie over them.
  if (leads && args.labels[row] >= args.first && args.labels[row] < args.first + args.classes) {
    args.target_logit[row] = args.logits[start + args.labels[row] - args.first];
  }
  const Real old_max = exists ? args.max_logit[row] : 0;
  auto larger = [](Real a, Real b) { return a > b || a != a ? a : b; };  // unlike fmax, it keeps NaN
  Real max_logit = old_max;
  for_each_run([&](int, Run<Real, N> logits) {
#pragma unroll
    for (int k = 0; k < N; k++) max_logit = larger(max_logit, logits[k]);
  });
  max_logit = team.reduce(max_logit, -infinity<Real>(), larger);

  const Real shift = max_logit == -infinity<Real>() ? 0 : max_logit;
  double added = 0;
  for_each_run([&](int run, Run<Real, N> terms) {
    Real partial = 0;
#pragma unroll
    for (int k = 0; k < N; k++) terms[k] = exp(terms[k] - shift), partial += terms[k];
    added += partial;
    args.out.write_run(start + int64(run) * N, terms);
  });
  added = team.sum(added);

  const Real shrink = max_logit > old_max ? exp(old_max - max_logit) : 1;
  if (leads) args.max_logit[row] = max_logit, args.sum_exp[row] = args.sum_exp[row] * shrink + added;
  if (exists && shrink != 1) {
    Real* const sums = args.sum_exp_row + row * args.width;
    for_each_element(
        team, args.width, 0, 0, [&](int at) { return sums[at]; }, [&](int at, Real sum) { sums[at] = sum * shrink; });
  }
}

template <class Real>
struct GradientArguments : Tile<Real> {
  const Real *shift, *factor, *target_weight;
};

// A thread takes a run of classes.
template <class Real, int N>
__global__ void softmax_gradient(const __grid_constant__ GradientArguments<Real> args) {
  const int64 at = thread_number() * N, row = at / args.classes, first = args.first + at % args.classes;
  if (row >= args.rows) return;
  Run<Real, N> run = load_run<N>(args.logits + at);
  const Real shift = args.shift[row], factor = args.factor[row], target_weight = args.target_weight[row];
  const int64 label = args.labels[row];
#pragma unroll
  for (int k = 0; k < N; k++) run[k] = factor * exp(run[k] - shift) - (first + k == label ? target_weight : 0);
  args.out.write_run(at, run);
}
