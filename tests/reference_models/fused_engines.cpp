#include "fused_engines.h"

#include <torch/cuda.h>

#include "fused/cuda_thread.h"
#include "fused/launch.h"

namespace lockstep::reference_models::fused {
namespace {

/// A CUDA block whose threads take turns. Blocks and threads go last first, to show any reliance
/// on their order.
template <int kThreads>
struct BlockOnHost {
  using Thread = CudaThread<kernels::Scalar, kThreads>;

  template <class Stored, class Fn>
  void each(Stored /*stored*/, int64_t begin, int64_t end, const Fn& fn) const {
    for (int number = kThreads - 1; number >= 0; --number) Thread{number}.each(begin, end, fn);
  }

  template <class Stored, class Fn>
  double sum(Stored stored, int64_t begin, int64_t end, const Fn& fn) const {
    double total = 0;
    for (int number = kThreads - 1; number >= 0; --number) {
      total += Thread{number}.sum(stored, begin, end, fn);
    }
    return static_cast<Real<Stored>>(total);
  }

  template <class Fn>
  void once(const Fn& fn) const {
    fn();
  }

  void sync() const {}
};

struct GridOnHost {
  template <class Body>
  static void run(const Body& body, Share share) {
    for (int64_t line = share.end - 1; line >= share.begin; --line) {
      body(BlockOnHost<Body::kThreads>{}, line);
    }
  }
};

constexpr Engine kCudaOnHost = Engine::of<GridOnHost>();

}  // namespace

std::vector<EngineKind> all_engines() {
  constexpr std::array kNames{"baseline", "avx2", "avx512"};
  std::vector<EngineKind> kinds;
  for (const Engine* engine : supported_engines())
    kinds.push_back({kNames.at(kinds.size()), engine});
  kinds.push_back({"cuda_on_host", &kCudaOnHost});
  if (torch::cuda::is_available()) kinds.push_back({"gpu", &kBaselineEngine, {c10::kCUDA, 0}});
  return kinds;
}

}  // namespace lockstep::reference_models::fused
