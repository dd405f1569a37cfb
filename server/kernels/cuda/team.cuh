// The threads that share one piece of work, and their reductions, whose order is fixed by the team's shape.
#pragma once

#include "formats.cuh"

constexpr int WARP = 32;

// The thread's number in the grid, for kernels whose threads work alone.
__device__ inline int64 thread_number() { return int64(blockIdx.x) * blockDim.x + threadIdx.x; }

// Members are `spacing` threads apart, and the threads between them belong to the teams of the next pieces.
// Both numbers are powers of two, and `spacing` is at most a warp. Either a team lies within one warp, or
// size·spacing is the whole block, which then needs `scratch`: 8·spacing bytes of shared memory for each warp.
//
// Every thread of the block must take part in each reduction, whether or not its team has work.
struct Team {
  int size, spacing, rank;
  char* scratch;

  __device__ Team(int size, int spacing, char* scratch)
      : size(size), spacing(spacing), rank(threadIdx.x / spacing & (size - 1)), scratch(scratch) {}

  // The team's number in the grid.
  __device__ int64 number() const {
    return int64(blockIdx.x) * (blockDim.x / size) + threadIdx.x / (size * spacing) * spacing + threadIdx.x % spacing;
  }

  __device__ bool spans_warps() const { return size * spacing > WARP; }

  // Gives every member the result. Memory accesses before it are ordered before those after it.
  template <class Value, class Combine>
  __device__ Value reduce(Value value, Value identity, Combine combine) const {
    value = reduce_in_warp(value, combine);
    if (!spans_warps()) {
      __syncwarp();
      return value;
    }
    Value* partials = reinterpret_cast<Value*>(scratch);
    const int lane = threadIdx.x % WARP, count = blockDim.x / WARP * spacing;
    if (lane < spacing) partials[threadIdx.x / WARP * spacing + lane] = value;
    __syncthreads();  // the partials are written
    value = identity;
#pragma unroll 1
    for (int at = lane; at < count; at += WARP) value = combine(value, partials[at]);
    __syncthreads();  // the partials are read, and the next reduction may write its own
    return reduce_in_warp(value, combine);
  }

  template <class Value>
  __device__ Value sum(Value value) const {
    return reduce(value, Value(0), [](Value a, Value b) { return a + b; });
  }

 private:
  template <class Value, class Combine>
  __device__ Value reduce_in_warp(Value value, Combine combine) const {
#pragma unroll
    for (int distance = 1; distance < WARP; distance *= 2) {
      if (distance >= spacing && distance < size * spacing) {
        value = combine(value, __shfl_xor_sync(0xFFFFFFFF, value, distance));
      }
    }
    return value;
  }
};
