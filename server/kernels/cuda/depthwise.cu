// The depthwise convolution: see `Backend.depthwise`. Neighbouring threads take neighbouring columns, and the
// elements that their windows share come from the caches. Every result is gathered, so nothing is added to.

#include "team.cuh"

struct Axis {
  int64 pixels, features, taps, stride, padding, dilation;

  // Where a tap of a feature lies. Like `feature_of` it gives a negative number if there is no such place.
  __device__ int64 pixel_of(int64 feature, int64 tap) const {
    const int64 pixel = feature * stride + tap * dilation - padding;
    return pixel < pixels ? pixel : -1;
  }

  __device__ int64 feature_of(int64 pixel, int64 tap) const {
    int64 feature = pixel + padding - tap * dilation;
    if (stride > 1) feature = feature < 0 || feature % stride ? -1 : feature / stride;
    return feature < features ? feature : -1;
  }
};

template <class Real>
struct DepthwiseArguments {
  Real *images, *filters, *features;
  double* partials;  // of the filters' gradient
  int64 count, groups, outputs;
  Axis down, across;
  int64 parts, part_lines, line_threads;  // of the filters' gradient
};

// The features, or the images' gradient. A thread takes ROWS of a column, which share their taps and divisions.
template <class Real, bool forward, int ROWS>
__global__ void depthwise_planes(const __grid_constant__ DepthwiseArguments<Real> args) {
  const Axis &down = args.down, &across = args.across;
  const int64 height = forward ? down.features : down.pixels, width = forward ? across.features : across.pixels;
  const int64 source_width = forward ? across.pixels : across.features;
  const int64 source_size = source_width * (forward ? down.pixels : down.features);
  const int64 strips = (height + ROWS - 1) / ROWS, strip = thread_number() / width, plane = strip / strips;
  const int64 top = strip % strips * ROWS, column = thread_number() % width;
  if (plane >= args.count * args.groups * (forward ? args.outputs : 1)) return;
  auto source_of = [](const Axis& axis, int64 place, int64 tap) {
    return forward ? axis.pixel_of(place, tap) : axis.feature_of(place, tap);
  };

  Real sums[ROWS] = {};
  const int64 first = forward ? plane : plane * args.outputs, end = first + (forward ? 1 : args.outputs);
#pragma unroll 1
  for (int64 features = first; features < end; features++) {  // a plane of them
    const Real* source =
        forward ? args.images + features / args.outputs * source_size : args.features + features * source_size;
    const Real* filter = args.filters + features % (args.groups * args.outputs) * down.taps * across.taps;
#pragma unroll 1
    for (int64 j = 0; j < across.taps; j++) {
      const int64 x = source_of(across, column, j);
      if (x < 0) continue;
#pragma unroll 1
      for (int64 i = 0; i < down.taps; i++) {
        const Real tap = filter[i * across.taps + j];
#pragma unroll
        for (int k = 0; k < ROWS; k++) {
          const int64 y = source_of(down, top + k, i);
          if (y >= 0) sums[k] += tap * source[y * source_width + x];
        }
      }
    }
  }
  Real* const out = forward ? args.features : args.images;
#pragma unroll
  for (int k = 0; k < ROWS; k++) {
    if (top + k < height) out[(plane * height + top + k) * width + column] = sums[k];
  }
}

// A warp takes a tap and a part of its lines, which are the rows of its features in all the images.
template <class Real>
__global__ void depthwise_filters(const __grid_constant__ DepthwiseArguments<Real> args) {
  const Axis &down = args.down, &across = args.across;
  const Team team(WARP, 1, nullptr);
  // Neighbouring warps take the taps of one part, and so read the same memory.
  const int64 taps = down.taps * across.taps, filters = args.groups * args.outputs;
  const int64 tap = team.number() % taps, part = team.number() / taps % args.parts;
  const int64 filter = team.number() / taps / args.parts, i = tap / across.taps, j = tap % across.taps;
  const int64 end = filter < filters ? min(args.count * down.features, (part + 1) * args.part_lines) : 0;

  double sum = 0;
  for (int64 line = part * args.part_lines + team.rank / args.line_threads; line < end;
       line += WARP / args.line_threads) {
    const int64 plane = line / down.features * filters + filter, row = line % down.features;
    const int64 y = down.pixel_of(row, i);
    if (y < 0) continue;
    const Real* pixels = args.images + (plane / args.outputs * down.pixels + y) * across.pixels;
    const Real* upstream = args.features + (plane * down.features + row) * across.features;
    for (int64 column = team.rank % args.line_threads; column < across.features; column += args.line_threads) {
      if (const int64 x = across.pixel_of(column, j); x >= 0) sum += upstream[column] * pixels[x];
    }
  }
  sum = team.sum(sum);
  if (filter < filters && team.rank == 0) args.partials[(filter * taps + tap) * args.parts + part] = sum;
}
