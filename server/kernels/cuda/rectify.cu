// The rectifier: see `Backend.rectify`. A thread takes one run of elements.

#include "team.cuh"

template <class T>
struct RectifyArguments {
  const T* input;
  Flat grad_output, out;
  const Arithmetic<T>* slope;
  Arithmetic<T>* slope_terms;
  int64 begin, end;  // of this launch's elements
  int64 channels, inner;
  double threshold;
};

template <int N, class T>
__device__ Run<Arithmetic<T>, N> slopes_from(const RectifyArguments<T>& args, int64 at) {
  int64 channel = 0, left = N;  // elements in that channel
  if (args.channels > 1) channel = at / args.inner % args.channels, left = args.inner - at % args.inner;
  Run<Arithmetic<T>, N> slopes;
#pragma unroll
  for (int k = 0; k < N; k++, left--) {
    if (!left) channel = channel + 1 < args.channels ? channel + 1 : 0, left = args.inner;
    slopes[k] = args.slope[channel];
  }
  return slopes;
}

template <class T, int N>
__global__ void rectify(const __grid_constant__ RectifyArguments<T> args) {
  using Real = Arithmetic<T>;
  const int64 at = args.begin + thread_number() * N;
  if (at >= args.end) return;
  const bool is_backward = args.grad_output.data;
  const Run<Real, N> x = converted<Real>(load_run<N>(args.input + at));
  Run<Real, N> passed = is_backward ? args.grad_output.template read_run<Real, N>(at) : x;

  if (args.slope_terms) {
    Run<Real, N> terms;
#pragma unroll
    for (int k = 0; k < N; k++) terms[k] = x[k] > 0 ? 0 : x[k] * passed[k];
    store_run(args.slope_terms + at, terms);
  }
  if (!args.out.data) return;
  if (args.slope) {
    const Run<Real, N> slopes = slopes_from<N>(args, at);
#pragma unroll
    for (int k = 0; k < N; k++) passed[k] = x[k] > 0 ? passed[k] : weighted(slopes[k], passed[k]);
  } else {
    const Real kink = args.threshold, floor = is_backward ? 0 : kink;
#pragma unroll
    for (int k = 0; k < N; k++) passed[k] = x[k] <= kink ? floor : passed[k];
  }
  args.out.write_run(at, passed);
}
