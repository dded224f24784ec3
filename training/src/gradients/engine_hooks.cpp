#include "gradients/engine_hooks.h"

#include <c10/util/ThreadLocalDebugInfo.h>
#include <torch/csrc/autograd/engine.h>

#include <atomic>
#include <mutex>

namespace lockstep::detail {
namespace {

namespace autograd = torch::autograd;

thread_local MakeSavedHooks saved_hooks;

// Autograd carries debug info into its threads.
const auto kKind = c10::DebugInfoKind::TEST_INFO_2;

struct Observer : c10::DebugInfoBase {
  /// Emptied when the scope ends, since a back end's thread may keep this for longer.
  SeeBackward see;
};

class FrontEngine final : public autograd::Engine {
 public:
  static void install() {
    static std::mutex mutex;
    const std::scoped_lock lock(mutex);
    if (&get_default_engine() == &instance()) return;
    instance().behind_ = &get_default_engine();
    autograd::set_default_engine_stub([]() -> Engine& { return instance(); });
  }

  autograd::variable_list execute(const autograd::edge_list& roots,
                                  const autograd::variable_list& inputs, bool keep_graph,
                                  bool create_graph, bool accumulate_grad,
                                  const autograd::edge_list& outputs) override {
    const auto* observer = dynamic_cast<Observer*>(c10::ThreadLocalDebugInfo::get(kKind));
    if (observer != nullptr && observer->see) observer->see(roots, accumulate_grad);
    // A GPU's nodes run on another thread, which has no such hooks. So none has them.
    const Scope unhooked([outer = std::exchange(saved_hooks, nullptr)] { saved_hooks = outer; });
    return behind_.load()->execute(roots, inputs, keep_graph, create_graph, accumulate_grad,
                                   outputs);
  }
  std::unique_ptr<autograd::AnomalyMetadata> make_anomaly_metadata() override {
    return behind_.load()->make_anomaly_metadata();
  }
  std::unique_ptr<autograd::SavedVariableHooks> get_default_saved_variable_hooks() override {
    return saved_hooks ? saved_hooks() : behind_.load()->get_default_saved_variable_hooks();
  }

 private:
  /// Never destroyed, since graphs may be at work while the process ends.
  static FrontEngine& instance() {
    static auto* const engine = new FrontEngine();
    return *engine;
  }

  std::atomic<Engine*> behind_ = nullptr;
};

}  // namespace

Scope hook_saved_tensors(MakeSavedHooks make) {
  FrontEngine::install();
  return Scope([outer = std::exchange(saved_hooks, std::move(make))] { saved_hooks = outer; });
}

Scope before_each_backward(SeeBackward see) {
  FrontEngine::install();
  const auto observer = std::make_shared<Observer>();
  observer->see = std::move(see);
  return Scope([observer, info = std::make_shared<c10::DebugInfoGuard>(kKind, observer)]() mutable {
    observer->see = nullptr;
    info.reset();
  });
}

}  // namespace lockstep::detail
