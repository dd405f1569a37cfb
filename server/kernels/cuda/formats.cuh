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

// An array of three axes whose format is known only at run time, as `operand` in launching.py describes it.
struct Operand {
  enum Format : int64 { FLOAT64, FLOAT32, FLOAT16, BFLOAT16 };

  void* data;  // null if it was left out
  Format format;
  int64 strides[3];  // in elements

  __device__ int64 offset(int64 i, int64 j, int64 k) const { return i * strides[0] + j * strides[1] + k * strides[2]; }

  template <class Real>
  __device__ Real read(int64 at) const {
    if (format == FLOAT32) return static_cast<const float32*>(data)[at];
    if (format == BFLOAT16) return widen(static_cast<const bfloat16*>(data)[at]);
    if (format == FLOAT16) return widen(static_cast<const float16*>(data)[at]);
    return static_cast<const float64*>(data)[at];
  }

  template <class Real>
  __device__ void write(int64 at, Real x) const {
    if (format == FLOAT32) static_cast<float32*>(data)[at] = x;
    else if (format == BFLOAT16) static_cast<bfloat16*>(data)[at] = narrow<bfloat16>(x);
    else if (format == FLOAT16) static_cast<float16*>(data)[at] = narrow<float16>(x);
    else static_cast<float64*>(data)[at] = x;
  }
};
