// Arithmetic that must round as the JAX code does, and the choice of vector instructions.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>

namespace jaxens {

// A signed integer sum. It is stored unsigned, so that bad input wraps where it would be undefined behaviour.
using Sum = uint32_t;

// The signed integer as wide as a float.
template <class Real>
using Ordinal = std::conditional_t<sizeof(Real) == 4, int32_t, int64_t>;

template <class Real>
constexpr Real kInfinity = std::numeric_limits<Real>::infinity();

template <class To, class From>
To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof(To));
  return to;
}

template <class Integer>
Integer flip_negatives(Integer bits) {
  return bits < 0 ? bits ^ std::numeric_limits<Integer>::max() : bits;
}

// Integers in the order of the floats. Both zeros have the same one.
template <class Real>
Ordinal<Real> to_ordinal(Real x) {
  return x == 0 ? 0 : flip_negatives(bit_cast<Ordinal<Real>>(x));
}

template <class Real>
Real from_ordinal(Ordinal<Real> ordinal) {
  return bit_cast<Real>(flip_negatives(ordinal));
}

template <class Real>
Real divide_or_zero(Real numerator, Real denominator) {
  return denominator == 0 ? 0 : numerator / denominator;
}

template <class Real>
Real to_real(Sum sum) {
  return static_cast<Real>(static_cast<int32_t>(sum));
}

// From a whole number. NaN and what is out of range give 0.
template <class Real>
Sum to_sum(Real whole) {
  return static_cast<Sum>(static_cast<int32_t>(std::abs(whole) < Real(0x1p31) ? whole : 0));
}

// The power of two in units of which terms whose sizes add up to `magnitude` sum to under 2**30.
template <class Real>
Real fixed_point_unit(double magnitude) {
  constexpr auto kMantissa = (Ordinal<Real>{1} << (std::numeric_limits<Real>::digits - 1)) - 1;
  const Real scaled = std::max(static_cast<Real>(magnitude) * Real(0x1p-29), std::numeric_limits<Real>::min());
  return bit_cast<Real>(bit_cast<Ordinal<Real>>(scaled) & ~kMantissa);
}

template <class Integer>
Integer ceil_divide(Integer count, Integer size) {
  return (count + size - 1) / size;
}

// Where part number `part` starts, when `count` items are cut into `n_parts`.
inline int32_t start_of_part(int64_t count, int64_t part, int64_t n_parts) {
  return static_cast<int32_t>(count * part / n_parts);
}

inline int bit_length(uint64_t number) {
  int length = 0;
  for (; number != 0; number >>= 1) ++length;
  return length;
}

inline int lowest_set_bit(uint64_t word) {
#ifdef __GNUC__
  return __builtin_ctzll(word);
#else
  return bit_length(word & (~word + 1)) - 1;
#endif
}

// Calls `visit` with `first` plus the place of each bit that is set, in ascending order.
template <class Visit>
void for_each_set_bit(uint64_t word, size_t first, const Visit& visit) {
  for (; word != 0; word &= word - 1) visit(first + lowest_set_bit(word));
}

inline void prefetch([[maybe_unused]] const void* address) {
#ifdef __GNUC__
  __builtin_prefetch(address);
#endif
}

// Loops over cuts and rows run in whole vectors of this many, so their buffers have as much slack.
constexpr int kLanes = 8;

// The sum of `term(i)` for i below `count`, in an order that is fixed and lets the compiler use vectors.
template <class Real, class Term>
double sum_of(int32_t count, Term term) {
  constexpr int32_t kRun = 1024;
  double total = 0;
  int32_t index = 0;
  while (index + kLanes <= count) {
    Real lanes[kLanes] = {};
    for (const int32_t end = std::min(index + kRun, count); index + kLanes <= end; index += kLanes) {
      for (int lane = 0; lane < kLanes; ++lane) lanes[lane] += term(index + lane);
    }
    for (const Real lane : lanes) total += lane;
  }
  for (; index < count; ++index) total += term(index);
  return total;
}

// `vectorized(body)` runs a copy of `body` compiled for AVX2 if the processor has it. Both copies round alike.
#if defined(__GNUC__) && defined(__x86_64__) && !defined(__AVX2__)
template <class Body>
__attribute__((target("avx2,bmi,bmi2"), flatten)) auto with_avx2(const Body& body) {
  return body();
}

inline const bool kHasAvx2 = (__builtin_cpu_init(), __builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi2"));

template <class Body>
auto vectorized(const Body& body) {
  return kHasAvx2 ? with_avx2(body) : body();
}
#else
template <class Body>
auto vectorized(const Body& body) {
  return body();
}
#endif

}  // namespace jaxens
