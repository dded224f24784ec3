#pragma once

#include <lockstep/kernels/detail/lanes/vector.h>

#include "fused/engine.h"

namespace lockstep::reference_models::fused {

/// One thread, with a target's vectors. See Note [Fused bodies]. fp64 is for checking results, so
/// it goes without them.
template <class Target>
class CpuTeam {
 public:
  template <class Body>
  [[gnu::flatten]] static void run(const Body& body, Share share) {
    for (int64_t line = share.begin; line < share.end; ++line) body(CpuTeam{}, line);
  }

  template <class Stored, class Fn>
  LOCKSTEP_INLINE void each(Stored /*stored*/, int64_t begin, int64_t end, const Fn& fn) const {
    int64_t i = begin;
    if constexpr (!std::is_same_v<Stored, double>) {
      for (; i + kWidth <= end; i += kWidth) fn(Wide{}, i);
    }
    for (; i < end; ++i) fn(kernels::Scalar{}, i);
  }

  template <class Stored, class Fn>
  LOCKSTEP_INLINE double sum(Stored /*stored*/, int64_t begin, int64_t end, const Fn& fn) const {
    double total = 0;
    int64_t i = begin;
    if constexpr (!std::is_same_v<Stored, double>) {
      while (i + kWidth <= end) {
        const int64_t limit = lesser(end, i + kTermsInFp32 * kWidth);
        typename Target::Floats part{};
        for (; i + kWidth <= limit; i += kWidth) part += fn(Wide{}, i);
        const auto pairs = Target::low(part) + Target::high(part);
        for (int lane = 0; lane < kWidth / 2; ++lane) total += pairs[lane];
      }
    }
    for (; i < end; ++i) total += fn(kernels::Scalar{}, i);
    return total;
  }

  template <class Fn>
  LOCKSTEP_INLINE void once(const Fn& fn) const {
    fn();
  }

  LOCKSTEP_INLINE void sync() const {}

 private:
  using Wide = kernels::Vector<Target>;
  static constexpr int64_t kWidth = Wide::template kWidth<float>;
  /// So that a long row's sum is as precise as a short one's.
  static constexpr int64_t kTermsInFp32 = 64;
};

}  // namespace lockstep::reference_models::fused
