// The products of vectors with picked rows: see `Backend.gather_dot`. A part of a warp takes each pair.

#include "team.cuh"

template <class Real>
struct DotArguments {
  Flat source;
  const int64* rows;
  const Real* vectors;
  Real *out, *squares;
  int64 pairs, each, width, team_size;
};

template <class Real, int N>
__global__ void gather_dot(const __grid_constant__ DotArguments<Real> args) {
  const Team team(args.team_size, 1, nullptr);
  const int64 pair = team.number();
  Real dot = 0, square = 0;
  if (pair < args.pairs) {
    const int64 row = args.rows[pair] * args.width;
    const Real* const vector = args.vectors + pair / args.each * args.width;
    for (int64 at = team.rank * N; at < args.width; at += team.size * N) {
      const Run<Real, N> elements = args.source.template read_run<Real, N>(row + at), factors = load_run<N>(vector + at);
#pragma unroll
      for (int k = 0; k < N; k++) dot += elements[k] * factors[k], square += elements[k] * elements[k];
    }
  }
  dot = team.sum(dot), square = team.sum(square);
  if (pair < args.pairs && team.rank == 0) {
    args.out[pair] = dot;
    if (args.squares) args.squares[pair] = square;
  }
}
