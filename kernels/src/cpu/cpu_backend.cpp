#include <ATen/Parallel.h>
#include <ATen/Version.h>

#include <algorithm>
#include <cctype>
#include <numeric>
#include <string>
#include <vector>

#include <lockstep/kernels/detail/float_mode.h>
#include "backend.h"
#include "cpu/loops.h"

namespace lockstep::kernels {
namespace {

// Less work than this is done sooner than another thread wakes.
constexpr std::int64_t kElementsPerThread = 4 * kChunkSize;

/// Calls `fn(task, range, chunk)` for each chunk. Threads get equal shares of the elements, not of
/// the chunks, since a model's small tensors often come together.
template <class Fn>
void for_each_chunk(const Plan& plan, const Fn& fn) {
  at::parallel_for(
      0, plan.elements(), kElementsPerThread, [&](std::int64_t begin, std::int64_t end) {
        const FloatMode mode;
        const auto tasks = plan.tasks();
        auto task = std::partition_point(tasks.begin(), tasks.end(), [&](const Task& candidate) {
          return candidate.first_element + candidate.size <= begin;
        });
        // A chunk belongs to the share that holds its first element.
        for (; task != tasks.end() && task->first_element < end; ++task) {
          const std::int64_t skipped = std::max<std::int64_t>(begin - task->first_element, 0);
          const std::int64_t limit = std::min(task->size, end - task->first_element);
          for (auto i = chunks_in(skipped); i * kChunkSize < limit; ++i) {
            fn(*task, range_of(*task, task->first_chunk + i), task->first_chunk + i);
          }
        }
      });
}

template <class T>
std::span<const T> chunks_of(const Task& task, const std::vector<T>& all) {
  return std::span(all).subspan(task.first_chunk, chunks_in(task.size));
}

Partial total_of(std::span<const Partial> partials) {
  Partial total{};
  for (const Partial& partial : partials) total = combine(total, partial);
  return total;
}

class CpuBackend final : public Backend {
 public:
  explicit CpuBackend(const Loops& loops) : loops_(loops) {}

  void measure(const Plan& plan, const Decision& decision, Status* status) override {
    measure_chunks(plan, decision.norm);
    conclude(partials_, decision, status);
  }

  void measure_parts(const Plan& plan, Norm norm, Partial* sums) override {
    for_each_chunk(plan, [&](const Task& task, Range range, std::int64_t /*chunk*/) {
      sums[sum_at(task, range)] = loops_.measure(task, range, norm);
    });
  }

  void conclude(std::span<const Partial> sums, const Decision& decision, Status* status) override {
    const FloatMode mode;
    decide(total_of(sums), decision, *status);
  }

  void probe(const Plan& plan, const Status* status, double clip_value, Squares* sums) override {
    if (status->overflow != 0) return;
    for_each_chunk(plan, [&](const Task& task, Range range, std::int64_t /*chunk*/) {
      if (task.first_sum < 0) return;
      sums[sum_at(task, range)] = loops_.probe(
          task, range, {plan.recipes()[task.recipe], status->multiplier, clip_value, 0});
    });
  }

  void update(const Plan& plan, const Status* status, double clip_value,
              const Squares* sums) override {
    if (status->overflow != 0) return;
    const auto tasks = plan.tasks();
    std::vector<double> rates(sums != nullptr ? tasks.size() : 0);
    for (std::size_t t = 0; t < rates.size(); ++t) {
      const Task& task = tasks[t];
      if (task.first_sum < 0) continue;
      const FloatMode mode;
      rates[t] = rate_of(plan.recipes()[task.recipe], sums + task.first_sum, sums_of(task));
    }
    for_each_chunk(plan, [&](const Task& task, Range range, std::int64_t /*chunk*/) {
      const std::size_t t = &task - tasks.data();
      // Small weights lie all over the heap, where no prefetcher finds them.
      constexpr std::size_t kAhead = 4;
      if (t + kAhead < tasks.size()) __builtin_prefetch(tasks[t + kAhead].weight);
      loops_.update(task, range,
                    {plan.recipes()[task.recipe], status->multiplier, clip_value,
                     rates.empty() ? 0 : rates[t]});
    });
  }

  void recode(const Plan& plan, const Recoding& plain) override {
    for_each_chunk(plan, [&](const Task& task, Range range, std::int64_t /*chunk*/) {
      loops_.recode(task, range, plain);
    });
  }

  void rescale(const Plan& plan, const Status* status, double clip_value) override {
    for_each_chunk(plan, [&](const Task& task, Range range, std::int64_t /*chunk*/) {
      loops_.rescale(task, range, status->multiplier, clip_value);
    });
  }

  void blend(const Plan& plan, const Blend& how) override {
    for_each_chunk(plan, [&](const Task& task, Range range, std::int64_t /*chunk*/) {
      loops_.blend(task, range, how);
    });
  }

  void copy(const Plan& plan) override {
    for_each_chunk(plan, [](const Task& task, Range range, std::int64_t /*chunk*/) {
      std::memcpy(static_cast<char*>(task.weight) + range.begin,
                  static_cast<const char*>(task.grad) + range.begin, range.end - range.begin);
    });
  }

  void norms(const Plan& plan, double* out) override {
    measure_chunks(plan, Norm::l2);
    const FloatMode mode;
    for (const Task& task : plan.tasks()) {
      *out++ = std::sqrt(total_of(chunks_of(task, partials_)).sum_of_squares);
    }
  }

  void checksums(const Plan& plan, std::uint64_t* out) override {
    std::vector<std::uint64_t> sums(plan.chunks());
    for_each_chunk(plan, [&](const Task& task, Range range, std::int64_t chunk) {
      sums[chunk] = loops_.checksum(task, range);
    });
    for (const Task& task : plan.tasks()) {
      const auto own = chunks_of(task, sums);
      *out++ = std::accumulate(own.begin(), own.end(), std::uint64_t{0});
    }
  }

 private:
  void measure_chunks(const Plan& plan, Norm norm) {
    partials_.resize(plan.chunks());
    for_each_chunk(plan, [&](const Task& task, Range range, std::int64_t chunk) {
      partials_[chunk] = loops_.measure(task, range, norm);
    });
  }

  const Loops& loops_;
  std::vector<Partial> partials_;
};

const Loops& choose_loops() {
  std::string wanted = at::get_cpu_capability();
  for (char& letter : wanted) letter = static_cast<char>(std::tolower(letter));
  const auto supported = supported_loops();
  for (const Loops* loops : supported) {
    if (wanted == loops->name) return *loops;
  }
  // LibTorch takes ATEN_CPU_CAPABILITY on trust, even where the processor has less.
  return wanted.starts_with("avx") ? *supported.back() : *supported.front();
}

}  // namespace

const Loops& preferred_loops() {
  static const Loops& chosen = choose_loops();
  return chosen;
}

std::unique_ptr<Backend> make_cpu_backend(const Loops& loops) {
  return std::make_unique<CpuBackend>(loops);
}

}  // namespace lockstep::kernels
