#pragma once

// The CPU's pass 2. See Note [One source for all processors].

#include "cpu/vector_sums.h"

namespace lockstep::kernels {

template <class Target>
class VectorUpdate {
 public:
  static void update(const Task& task, Range range, const Context& context) {
    with_loop(task, context, [&]<class Rule, class Weight, class Grad>(Loop<Rule, Weight, Grad>*) {
      const auto run = [&](Range strip, Real<Weight>* const* moments) {
        Loop<Rule, Weight, Grad>::update(task, strip, context, moments);
      };
      for_each_strip<Real<Weight>>(task, range, context, /*writes=*/true, run);
    });
  }

  static Squares probe(const Task& task, Range range, const Context& context) {
    Squares sums{};
    with_loop(task, context, [&]<class Rule, class Weight, class Grad>(Loop<Rule, Weight, Grad>*) {
      if constexpr (Rule::kNeedsNorms) {
        const auto run = [&](Range strip, Real<Weight>* const* moments) {
          Loop<Rule, Weight, Grad>::probe(task, strip, context, moments, sums);
        };
        for_each_strip<Real<Weight>>(task, range, context, /*writes=*/false, run);
      }
    });
    return sums;
  }

  static void recode(const Task& task, Range range, const Recoding& plain) {
    for (std::int64_t i = range.begin; task.coded && i < range.end; i += kStripSize) {
      recode_moments<Wide, kStripSize>(task, plain, i);
    }
    if (plain.master == nullptr) return;
    constexpr std::int64_t kWidth = Wide::template kWidth<float>;
    const auto weights = weights_of<BFloat16>(task);
    std::int64_t i = range.begin;
    for (; i + kWidth <= range.end; i += kWidth) recode_master<Wide>(weights, plain, i);
    for (; i < range.end; ++i) recode_master<Scalar>(weights, plain, i);
  }

 private:
  using Wide = Vector<Target>;

  /// Decoded moments and a probe's results stay in the first-level cache for this many elements.
  static constexpr std::int64_t kStripSize = 512;

  /// Runs over a range, whose first element's moments are at the start of `moments`.
  template <class Rule, class Weight, class Grad>
  class Loop {
   public:
    using T = Real<Weight>;

    /// Its members are local copies, which are not reloaded after each store.
    [[gnu::flatten, gnu::noinline]] static void update(const Task& task, Range range,
                                                       const Context& context, T* const* moments) {
      Loop(task, range, context, moments).template run<true>();
    }

    /// The range is a strip.
    [[gnu::flatten, gnu::noinline]] static void probe(const Task& task, Range range,
                                                      const Context& context, T* const* moments,
                                                      Squares& sums) {
      alignas(64) T weights[kStripSize];
      alignas(64) T directions[kStripSize];
      Loop(task, range, context, moments).template run<false>(weights, directions);
      const Range all{0, range.end - range.begin};
      sums.weight += VectorSums<Target>::template measure<false>(weights, all).sum_of_squares;
      sums.direction += VectorSums<Target>::template measure<false>(directions, all).sum_of_squares;
    }

   private:
    static constexpr std::int64_t kWidth = Wide::template kWidth<Weight>;
    /// Vectors whose roots and divisions are under way together.
    static constexpr int kGroup = 2;

    Loop(const Task& task, Range range, const Context& context, T* const* moments)
        : range_(range),
          grad_(static_cast<const Grad*>(task.grad)),
          weights_(weights_of<Weight>(task)),
          moments_{moments[0], moments[1], moments[2]},
          used_(context.recipe.moments),
          coded_(task.coded),
          stepper_(context) {}

    bool has(int m) const { return Rule::kNames[m] != nullptr && uses(used_, m); }

    template <bool kWrites>
    void run(T* weights = nullptr, T* directions = nullptr) const {
      std::int64_t i = range_.begin;
      for (; i + kGroup * kWidth <= range_.end; i += kGroup * kWidth) {
        look_ahead(i);
        at<kWrites, Wide, kGroup>(i, weights, directions);
      }
      for (; i + kWidth <= range_.end; i += kWidth) at<kWrites, Wide, 1>(i, weights, directions);
      for (; i < range_.end; ++i) at<kWrites, Scalar, 1>(i, weights, directions);
    }

    template <class Stored>
    static void prefetch_group(const Stored* from) {
      LOCKSTEP_UNROLL
      for (std::size_t line = 0; line < kGroup * kWidth * sizeof(Stored); line += 64) {
        prefetch(from, kAheadAmongOthers + line);
      }
    }

    void look_ahead(std::int64_t i) const {
      prefetch_group(grad_ + i);
      prefetch_group(weights_.weight + i);
      if (kIsHalf<Weight> && weights_.form == Master::full) prefetch_group(weights_.master + i);
      if (kIsHalf<Weight> && weights_.form == Master::remainder)
        prefetch_group(weights_.remainder + i);
      LOCKSTEP_UNROLL
      for (int m = 0; m < kMostMoments; ++m) {
        if (!coded_ && has(m)) prefetch_group(moments_[m] + (i - range_.begin));
      }
    }

    template <bool kWrites, class Lanes, int kCount>
    void at(std::int64_t i, T* weights, T* directions) const {
      constexpr std::int64_t kStride = Lanes::template kWidth<Weight>;
      const std::int64_t own = i - range_.begin;
      decltype(Lanes::load(weights_.weight)) weight[kCount], moments[kCount][kMostMoments];
      weights_.template load<Lanes>(i, weight);
      LOCKSTEP_UNROLL
      for (int k = 0; k < kCount; ++k) {
        const std::int64_t place = own + k * kStride;
        LOCKSTEP_UNROLL
        for (int m = 0; m < kMostMoments; ++m) {
          moments[k][m] = has(m) ? Lanes::load(moments_[m] + place) : decltype(+weight[0]){};
        }
        const auto grad = Lanes::load(grad_ + i + k * kStride);
        if constexpr (kWrites) {
          weight[k] = stepper_.template step<Lanes>(grad, weight[k], moments[k]);
          LOCKSTEP_UNROLL
          for (int m = 0; m < kMostMoments; ++m) {
            if (has(m)) Lanes::store(moments_[m] + place, moments[k][m]);
          }
        } else {
          Lanes::store(weights + place, weight[k]);
          Lanes::store(directions + place,
                       stepper_.template apply<Lanes>(grad, weight[k], moments[k]));
        }
      }
      if constexpr (kWrites) weights_.template store<Lanes>(i, weight);
    }

    Range range_;
    const Grad* grad_;
    WeightArrays<Weight> weights_;
    T* moments_[kMostMoments];
    unsigned used_;
    bool coded_;
    Stepper<Rule, T> stepper_;
  };

  template <class Fn>
  LOCKSTEP_INLINE static void with_loop(const Task& task, const Context& context, const Fn& fn) {
    Rules::with(context.recipe.rule, [&]<class Rule>(Rule) {
      with_types(task.weight_type, task.grad_type != task.weight_type,
                 [&]<class Weight, class Grad>(Weight, Grad) {
                   fn(static_cast<Loop<Rule, Weight, Grad>*>(nullptr));
                 });
    });
  }

  /// Calls `fn(strip, moments)` over the range, with plain moments whatever their form.
  template <class T, class Fn>
  LOCKSTEP_INLINE static void for_each_strip(const Task& task, Range range, const Context& context,
                                             bool writes, const Fn& fn) {
    const std::int64_t size = writes && !task.coded ? kChunkSize : kStripSize;
    alignas(64) float decoded[kMostMoments][kStripSize];
    for (std::int64_t i = range.begin; i < range.end; i += size) {
      const Range strip{i, range.end - i < size ? range.end : i + size};
      T* moments[kMostMoments] = {};
      LOCKSTEP_UNROLL
      for (int m = 0; m < kMostMoments; ++m) {
        if (task.coded) {
          moments[m] = reinterpret_cast<T*>(decoded[m]);
        } else if (task.state[m] != nullptr) {
          moments[m] = static_cast<T*>(task.state[m]) + i;
        }
      }
      if (task.coded) decode(task, strip, context.recipe, decoded);
      fn(strip, moments);
      if (task.coded && writes) encode(task, strip, context.recipe, decoded);
    }
  }

  [[gnu::noinline]] static void decode(const Task& task, Range strip, const Recipe& recipe,
                                       float (*values)[kStripSize]) {
    const CodedRun run = run_at(task, recipe.moments, strip.begin, strip.end - strip.begin);
    for (int m = 0; m < kMostMoments && run.codes[m] != nullptr; ++m) {
      for (int line = 0; line < kStripSize; line += 64) prefetch(run.codes[m] + line, kStripSize);
      prefetch(run.headers[m], 64);
    }
    run.decode<Wide>(values[0], values[1], values[2]);
  }

  [[gnu::noinline]] static void encode(const Task& task, Range strip, const Recipe& recipe,
                                       float (*values)[kStripSize]) {
    const CodedRun run = run_at(task, recipe.moments, strip.begin, strip.end - strip.begin);
    run.encode<Wide>(values[0], values[1], values[2], dither_at(recipe, task.before + strip.begin));
  }
};

}  // namespace lockstep::kernels
