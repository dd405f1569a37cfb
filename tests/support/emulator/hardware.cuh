// Takes the place of the kernels' hardware.cuh, and gives g++ what CUDA has built in.
//
// Blocks run one after another, and their threads are fibers. Each thread runs alone until it must wait, and
// each warp until it meets a barrier: as far ahead of the others as CUDA allows. Every other block runs its
// threads in reverse, so a missing barrier shows whichever side of it comes first.
#pragma once

#include <math.h>
#include <setjmp.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#include <algorithm>

#define __device__
#define __global__
#define __grid_constant__
#define __launch_bounds__(...)
#define __shared__ static

using std::max;
using std::min;

struct alignas(16) uint4 { unsigned x, y, z, w; };
static struct { unsigned x; } threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

constexpr int LANES = 32, MOST_THREADS = 1024, STACK_BYTES = 64 * 1024, POISON = 0xFF;

enum State { ENDED, AT_WARP_BARRIER, AT_BLOCK_BARRIER };

static struct Fiber {
  jmp_buf resume;
  bool started;
  State state;
  int shuffles;
  unsigned long long offered[2];  // to this shuffle and the last, which a slower lane may not have read yet
} fibers[MOST_THREADS];

static jmp_buf scheduler;
static void (*kernel)(const void*);
static const void* arguments;
static char* shared;

[[gnu::noinline]] static void wait(State state) {
  fibers[threadIdx.x].state = state;
  if (!_setjmp(fibers[threadIdx.x].resume)) _longjmp(scheduler, 1);
}

static void serve() {
  for (;; wait(ENDED)) kernel(arguments);
}

// Contexts only start a fiber, since switching them takes a system call.
[[gnu::noinline]] static void resume(int thread) {
  threadIdx.x = thread;
  if (_setjmp(scheduler)) return;
  if (fibers[thread].started) _longjmp(fibers[thread].resume, 1);
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack = {malloc(STACK_BYTES), 0, STACK_BYTES};
  makecontext(&context, serve, 0);
  fibers[thread].started = true;
  setcontext(&context);
}

// To its end or the next block barrier. Returns false if its lanes part ways.
static bool run_warp(int first, int flip) {
  do {
    for (int lane = 0; lane < LANES; lane++) resume(first + (lane ^ flip));
    for (int lane = 0; lane < LANES; lane++) {
      if (fibers[first + lane].state != fibers[first].state) return false;
    }
  } while (fibers[first].state == AT_WARP_BARRIER);
  return true;
}

static bool run_block(bool reversed) {
  const int threads = blockDim.x;
  for (int thread = 0; thread < threads; thread++) fibers[thread].shuffles = 0;
  do {
    for (int at = 0; at < threads; at += LANES) {
      if (!run_warp(reversed ? threads - LANES - at : at, reversed ? LANES - 1 : 0)) return false;
    }
    for (int at = 0; at < threads; at += LANES) {
      if (fibers[at].state != fibers[0].state) return false;
    }
  } while (fibers[0].state == AT_BLOCK_BARRIER);
  return true;
}

// Returns what went wrong, or null.
template <auto function, class Arguments>
const char* launch(void (*)(Arguments), const void* given, int size, int blocks, int threads, char* memory, int bytes) {
  static int launches;
  if (size != sizeof(Arguments)) return "the arguments do not have the size of the kernel's struct";
  kernel = [](const void* each) { function(*static_cast<const Arguments*>(each)); };
  arguments = given, shared = memory, gridDim.x = blocks, blockDim.x = threads, launches++;
  for (blockIdx.x = 0; blockIdx.x < gridDim.x; blockIdx.x++) {
    memset(shared, POISON, bytes);
    if (!run_block((launches + blockIdx.x) % 2)) {
      for (Fiber& fiber : fibers) fiber.started = false;
      return "some threads met a barrier or a shuffle that others did not";
    }
  }
  return nullptr;
}

template <class To, class From>
To bits_as(From value) { return __builtin_bit_cast(To, value); }

template <class Real>
Real unfused(Real value) {
  volatile Real stored = value;
  return stored;
}

}  // namespace emulator

inline void __syncthreads() { emulator::wait(emulator::AT_BLOCK_BARRIER); }
inline void __syncwarp() { emulator::wait(emulator::AT_WARP_BARRIER); }

template <class Value>
Value __shfl_xor_sync(unsigned lanes, Value value, int distance) {
  if (lanes != 0xFFFFFFFF) abort();
  const int turn = emulator::fibers[threadIdx.x].shuffles++ % 2;
  memcpy(&emulator::fibers[threadIdx.x].offered[turn], &value, sizeof value);
  __syncwarp();
  memcpy(&value, &emulator::fibers[threadIdx.x ^ distance].offered[turn], sizeof value);
  return value;
}

inline uint4 __ldcs(const uint4* source) { return *source; }
inline void __stcs(uint4* target, uint4 value) { *target = value; }
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline float __fmul_rn(float a, float b) { return emulator::unfused(a * b); }
inline double __dmul_rn(double a, double b) { return emulator::unfused(a * b); }
inline float __uint_as_float(unsigned bits) { return emulator::bits_as<float>(bits); }
inline unsigned __float_as_uint(float value) { return emulator::bits_as<unsigned>(value); }
inline int __double2loint(double value) { return emulator::bits_as<long>(value); }
inline int __double2hiint(double value) { return emulator::bits_as<long>(value) >> 32; }
inline double __hiloint2double(int high, int low) {
  return emulator::bits_as<double>(long(high) << 32 | unsigned(low));
}
inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned by) {
  return (long(high) << 32 | low) >> by % 32;
}

inline char* shared_memory() { return emulator::shared; }
inline float quick_exp2(float x) { return x < -126 ? 0 : exp2f(x); }
inline float from_float16(unsigned short bits) { return emulator::bits_as<_Float16>(bits); }

inline unsigned to_float16_pair(float low, float high) {
  auto rounded = [](float x) -> unsigned { return emulator::bits_as<unsigned short>(_Float16(x)); };
  return rounded(high) << 16 | rounded(low);
}

inline unsigned to_bfloat16_pair(float low, float high) {
  auto rounded = [](float x) {
    const unsigned bits = __float_as_uint(x);
    return x != x ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  };
  return rounded(high) << 16 | rounded(low);
}
