#pragma once

// What one CUDA thread does in pass 2. As in threads.h, tests run these on the host.

#include "cuda/packs.h"

namespace lockstep::kernels {

/// Neighbouring elements in a thread's registers, whatever their stored forms. Types and rules are
/// chosen one after the other, so that the code grows with their sum and not with their product.
///
/// Packs are sized for plain moments, which are most of the traffic. With coded ones a thread takes
/// a whole block, so that it needs no other thread to find the block's range.
template <class Lanes, class T, bool kCoded>
class Batch {
 public:
  static constexpr int kCount = kCoded ? kBlockSize : kPackSize<T>;

  /// Calls `fn(batch, access, i)` for each of the thread's batches, loaded.
  template <class Fn>
  LOCKSTEP_INLINE static void for_each(const Task& task, Range range, int thread, unsigned used,
                                       const Fn& fn) {
    for_each_pack<kCount>(range, thread, is_aligned(task), [&](auto access, std::int64_t i) {
      Batch batch(used);
      // All loads are issued before the first value is needed.
      batch.load_moments(task, access, i);
      with_types(task.weight_type, task.grad_type != task.weight_type, [&](auto weight, auto grad) {
        batch.template load_weights<decltype(weight), decltype(grad)>(task, access, i);
      });
      if (kCoded) batch.decode();
      fn(batch, access, i);
    });
  }

  template <class Rule>
  LOCKSTEP_INLINE void step(Rule /*rule*/, [[maybe_unused]] const Context& context) {
    if constexpr (!kCoded || Rule::kCodes) {
      const Stepper<Rule, T> stepper(context);
      LOCKSTEP_UNROLL
      for (int k = 0; k < kCount; ++k) {
        T own[] = {moments_[0].items[k], moments_[1].items[k], moments_[2].items[k]};
        weights_[k] = stepper.template step<Lanes>(grads_[k], weights_[k], own);
        LOCKSTEP_UNROLL
        for (int m = 0; m < kMostMoments; ++m) moments_[m].items[k] = own[m];
      }
    }
  }

  template <class Rule>
  LOCKSTEP_INLINE void probe(Rule /*rule*/, [[maybe_unused]] const Context& context,
                             [[maybe_unused]] std::int64_t available,
                             [[maybe_unused]] Squares& sums) const {
    if constexpr (Rule::kNeedsNorms) {
      const Stepper<Rule, T> stepper(context);
      LOCKSTEP_UNROLL
      for (int k = 0; k < kCount; ++k) {
        T own[] = {moments_[0].items[k], moments_[1].items[k], moments_[2].items[k]};
        const double weight = weights_[k];
        const double direction = stepper.template apply<Lanes>(grads_[k], weights_[k], own);
        sums.weight += weight * weight;
        sums.direction += k < available ? direction * direction : 0;
      }
    }
  }

  template <class Access>
  LOCKSTEP_INLINE void store(const Task& task, const Recipe& recipe, Access access,
                             std::int64_t i) {
    with_type(task.weight_type,
              [&](auto weight) { store_weights<decltype(weight)>(task, access, i); });
    if (kCoded) encode(dither_at(recipe, task.before + i));
    const CodedRun stored = run_at(task, kCoded ? used_ : 0, i);
    LOCKSTEP_UNROLL
    for (int m = 0; m < kMostMoments; ++m) {
      if (!uses(used_, m)) continue;
      if (kCoded) {
        WholeAccess<kCount>{}.store(stored.codes[m], codes_[m]);
        *stored.headers[m] = headers_[m];
      } else {
        access.store(static_cast<T*>(task.state[m]) + i, moments_[m]);
      }
    }
  }

 private:
  /// Local copies of a weight's arrays.
  template <class Weight>
  struct Staged {
    Pack<Weight, kCount> weight{};
    Pack<float, kCount> master{};
    Pack<std::uint16_t, kCount> remainder{};

    LOCKSTEP_INLINE WeightArrays<Weight> arrays(Master form) {
      return {weight.items, master.items, remainder.items, form};
    }
  };

  LOCKSTEP_INLINE explicit Batch(unsigned used) : used_(used) {}

  /// All to 16 bytes, which is more than halves need. Buffers and allocations have that anyway.
  LOCKSTEP_INLINE static bool is_aligned(const Task& task) {
    const auto bytes = [](const void* array) { return static_cast<const char*>(array); };
    return are_aligned<16>(bytes(task.grad), bytes(task.weight), bytes(task.master),
                           bytes(task.state[0]), bytes(task.state[1]), bytes(task.state[2]));
  }

  template <class Access>
  LOCKSTEP_INLINE void load_moments(const Task& task, Access access, std::int64_t i) {
    const CodedRun stored = run_at(task, kCoded ? used_ : 0, i);
    LOCKSTEP_UNROLL
    for (int m = 0; m < kMostMoments; ++m) {
      if (!uses(used_, m)) continue;
      if (kCoded) {
        codes_[m] = WholeAccess<kCount>{}.load(stored.codes[m]);
        headers_[m] = *stored.headers[m];
      } else {
        moments_[m] = access.load(static_cast<const T*>(task.state[m]) + i);
      }
    }
  }

  template <class Weight, class Grad, class Access>
  LOCKSTEP_INLINE void load_weights([[maybe_unused]] const Task& task,
                                    [[maybe_unused]] Access access,
                                    [[maybe_unused]] std::int64_t i) {
    if constexpr (std::is_same_v<Real<Weight>, T>) {
      const auto stored = weights_of<Weight>(task);
      const auto grads = access.load(static_cast<const Grad*>(task.grad) + i);
      Staged<Weight> staged{access.load(stored.weight + i)};
      if (kIsHalf<Weight> && stored.form == Master::full)
        staged.master = access.load(stored.master + i);
      if (kIsHalf<Weight> && stored.form == Master::remainder)
        staged.remainder = access.load(stored.remainder + i);
      LOCKSTEP_UNROLL
      for (int k = 0; k < kCount; ++k) grads_[k] = Lanes::load(&grads.items[k]);
      staged.arrays(stored.form).template load<Lanes>(0, weights_);
    }
  }

  template <class Weight, class Access>
  LOCKSTEP_INLINE void store_weights([[maybe_unused]] const Task& task,
                                     [[maybe_unused]] Access access,
                                     [[maybe_unused]] std::int64_t i) const {
    if constexpr (std::is_same_v<Real<Weight>, T>) {
      const auto stored = weights_of<Weight>(task);
      Staged<Weight> staged;
      staged.arrays(stored.form).template store<Lanes>(0, weights_);
      access.store(stored.weight + i, staged.weight);
      if (kIsHalf<Weight> && stored.form == Master::full)
        access.store(stored.master + i, staged.master);
      if (kIsHalf<Weight> && stored.form == Master::remainder)
        access.store(stored.remainder + i, staged.remainder);
    }
  }

  LOCKSTEP_INLINE CodedRun block() {
    return {{codes_[0].items, codes_[1].items, codes_[2].items},
            {&headers_[0], &headers_[1], &headers_[2]},
            used_,
            1};
  }

  LOCKSTEP_INLINE void decode() {
    if constexpr (kCoded) {
      block().template decode<Lanes>(moments_[0].items, moments_[1].items, moments_[2].items);
    }
  }

  LOCKSTEP_INLINE void encode([[maybe_unused]] Dither dither) {
    if constexpr (kCoded) {
      block().template encode<Lanes>(moments_[0].items, moments_[1].items, moments_[2].items,
                                     dither);
    }
  }

  unsigned used_;
  T grads_[kCount] = {};
  T weights_[kCount] = {};
  Pack<T, kCount> moments_[kMostMoments] = {};
  Pack<std::uint8_t, kCount> codes_[kMostMoments] = {};
  std::uint16_t headers_[kMostMoments] = {};
};

/// Calls `fn(batch, access, i)` for the thread's batches, if the task is of this form. Coded tasks
/// have kernels of their own, since they need several times the registers.
template <class Lanes, bool kCoded, class Fn>
LOCKSTEP_INLINE void for_each_batch(const Task& task, Range range, int thread, const Recipe& recipe,
                                    const Fn& fn) {
  if (task.coded != kCoded) return;
  if (task.weight_type != Type::f64) {
    Batch<Lanes, float, kCoded>::for_each(task, range, thread, recipe.moments, fn);
  } else if (!kCoded) {
    Batch<Lanes, double, false>::for_each(task, range, thread, recipe.moments, fn);
  }
}

template <class Lanes, bool kCoded>
LOCKSTEP_INLINE void update_thread(const Task& task, Range range, int thread,
                                   const Context& context) {
  for_each_batch<Lanes, kCoded>(
      task, range, thread, context.recipe, [&](auto& batch, auto access, std::int64_t i) {
        Rules::with(context.recipe.rule, [&](auto rule) { batch.step(rule, context); });
        batch.store(task, context.recipe, access, i);
      });
}

template <class Lanes, bool kCoded>
LOCKSTEP_INLINE Squares probe_thread(const Task& task, Range range, int thread,
                                     const Context& context) {
  Squares sums{};
  for_each_batch<Lanes, kCoded>(
      task, range, thread, context.recipe, [&](auto& batch, auto /*access*/, std::int64_t i) {
        Rules::with(context.recipe.rule,
                    [&](auto rule) { batch.probe(rule, context, range.end - i, sums); });
      });
  return sums;
}

template <class Lanes>
LOCKSTEP_INLINE void recode_thread(const Task& task, Range range, int thread,
                                   const Recoding& plain) {
  for (std::int64_t i = range.begin + thread * kBlockSize; task.coded && i < range.end;
       i += kBlockThreads * kBlockSize) {
    recode_moments<Lanes, kBlockSize>(task, plain, i);
  }
  const auto weights = weights_of<BFloat16>(task);
  for (std::int64_t i = range.begin + thread; plain.master && i < range.end; i += kBlockThreads) {
    recode_master<Lanes>(weights, plain, i);
  }
}

}  // namespace lockstep::kernels
