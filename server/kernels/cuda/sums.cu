// Sums over more elements than a block should take. Teams leave partial sums, and a second launch adds those up.

#include "team.cuh"

template <class Real>
struct RowSumArguments {
  const double* partials;
  Real* out;
  int64 rows, width, team_size;
};

template <class Real>
__global__ void __launch_bounds__(1024) sum_rows(const __grid_constant__ RowSumArguments<Real> args) {
  const Team team(args.team_size, 1, shared_memory());
  const int64 row = team.number();
  double sum = 0;
  for (int64 at = team.rank; row < args.rows && at < args.width; at += team.size) {
    sum += args.partials[row * args.width + at];
  }
  sum = team.sum(sum);
  if (row < args.rows && team.rank == 0) args.out[row] = sum;
}
