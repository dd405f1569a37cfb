// The four stored float formats, and their conversion to and from the types that arithmetic uses.
#pragma once

#include "hardware.cuh"

using int64 = long long;
using float64 = double;
using float32 = float;
struct float16 { unsigned short bits; };
struct bfloat16 { unsigned short bits; };

__device__ inline double widen(float64 x) { return x; }
__device__ inline float widen(float32 x) { return x; }
__device__ inline float widen(float16 x) { return from_float16(x.bits); }
__device__ inline float widen(bfloat16 x) { return __uint_as_float(unsigned(x.bits) << 16); }

template <class T>
using Arithmetic = decltype(widen(T{}));

template <class T>
__device__ T narrow(Arithmetic<T> x) { return x; }
template <>
__device__ inline float16 narrow<float16>(float x) { return {(unsigned short)to_float16_pair(x, 0)}; }
template <>
__device__ inline bfloat16 narrow<bfloat16>(float x) { return {(unsigned short)to_bfloat16_pair(x, 0)}; }

template <class Real>
__device__ Real infinity() { return __uint_as_float(0x7F800000); }

// weight·value, where 0·∞ is 0.
template <class Real>
__device__ Real weighted(Real weight, Real value) { return weight == 0 && value == value ? 0 : weight * value; }

// A pack is 16 bytes of elements, the most that a thread moves in one instruction.
template <class T>
constexpr int PACK = 16 / sizeof(T);

// A pack's two halves, each as two words.
__device__ inline void unpack_half(float64, unsigned a, unsigned b, double* x) { x[0] = __hiloint2double(b, a); }
__device__ inline void unpack_half(float32, unsigned a, unsigned b, float* x) {
  x[0] = __uint_as_float(a), x[1] = __uint_as_float(b);
}
__device__ inline void unpack_half(float16, unsigned a, unsigned b, float* x) {
  x[0] = from_float16(a), x[1] = from_float16(a >> 16), x[2] = from_float16(b), x[3] = from_float16(b >> 16);
}
__device__ inline void unpack_half(bfloat16, unsigned a, unsigned b, float* x) {
  x[0] = __uint_as_float(a << 16), x[1] = __uint_as_float(a & 0xFFFF0000);
  x[2] = __uint_as_float(b << 16), x[3] = __uint_as_float(b & 0xFFFF0000);
}

__device__ inline void pack_half(float64, const double* x, unsigned& a, unsigned& b) {
  a = __double2loint(x[0]), b = __double2hiint(x[0]);
}
__device__ inline void pack_half(float32, const float* x, unsigned& a, unsigned& b) {
  a = __float_as_uint(x[0]), b = __float_as_uint(x[1]);
}
__device__ inline void pack_half(float16, const float* x, unsigned& a, unsigned& b) {
  a = to_float16_pair(x[0], x[1]), b = to_float16_pair(x[2], x[3]);
}
__device__ inline void pack_half(bfloat16, const float* x, unsigned& a, unsigned& b) {
  a = to_bfloat16_pair(x[0], x[1]), b = to_bfloat16_pair(x[2], x[3]);
}

template <class T>
__device__ void unpack(uint4 words, Arithmetic<T> (&x)[PACK<T>]) {
  unpack_half(T{}, words.x, words.y, x);
  unpack_half(T{}, words.z, words.w, x + PACK<T> / 2);
}

template <class T>
__device__ uint4 pack(const Arithmetic<T> (&x)[PACK<T>]) {
  uint4 words;
  pack_half(T{}, x, words.x, words.y);
  pack_half(T{}, x + PACK<T> / 2, words.z, words.w);
  return words;
}

// N neighbouring elements that move together: a pack or several where the arrays allow it, or else one element.
// `run_length` in launching.py chooses.
template <class T, int N>
struct alignas(N < PACK<T> ? N * sizeof(T) : 16) Run {
  T elements[N];

  __device__ T& operator[](int k) { return elements[k]; }
  __device__ const T& operator[](int k) const { return elements[k]; }
};

template <int N, class T>
__device__ Run<T, N> load_run(const T* first) { return *reinterpret_cast<const Run<T, N>*>(first); }

template <class To, class From, int N>
__device__ Run<To, N> converted(Run<From, N> run) {
  Run<To, N> result;
#pragma unroll
  for (int k = 0; k < N; k++) result[k] = narrow<To>(widen(run[k]));
  return result;
}

template <class T, class Real, int N>
__device__ void store_run(T* first, Run<Real, N> run) { *reinterpret_cast<Run<T, N>*>(first) = converted<T>(run); }

// A contiguous array whose format is known only at run time, as `flat` in launching.py describes it.
struct Flat {
  enum Format : int64 { FLOAT64, FLOAT32, FLOAT16, BFLOAT16 };

  void* data;  // null if it was left out
  Format format;

  template <class Real, int N>
  __device__ Run<Real, N> read_run(int64 at) const {
    return with_elements([&](auto* elements) { return converted<Real>(load_run<N>(elements + at)); });
  }

  template <class Real, int N>
  __device__ void write_run(int64 at, Run<Real, N> run) const {
    with_elements([&](auto* elements) { store_run(elements + at, run); });
  }

  template <class Use>
  __device__ auto with_elements(Use use) const {
    if (format == FLOAT32) return use(static_cast<float32*>(data));
    if (format == BFLOAT16) return use(static_cast<bfloat16*>(data));
    if (format == FLOAT16) return use(static_cast<float16*>(data));
    return use(static_cast<float64*>(data));
  }
};

// The same with three axes and any strides, as `operand` in launching.py describes it.
struct Operand : Flat {
  int64 strides[3];  // in elements

  __device__ int64 offset(int64 i, int64 j, int64 k) const { return i * strides[0] + j * strides[1] + k * strides[2]; }

  template <class Real>
  __device__ Real read(int64 at) const { return read_run<Real, 1>(at)[0]; }

  template <class Real>
  __device__ void write(int64 at, Real x) const { write_run(at, Run<Real, 1>{x}); }
};
