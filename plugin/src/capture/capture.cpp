// Note [Capture]
//
// Each set of input shapes goes through these runs, all of them real training steps:
//
//  1. One plain run, in which the body may set itself up.
//  2. Traced runs, until two from different steps agree. Any difference rules capture out.
//  3. The recording, which is traced too and must agree.
//  4. Replays. After every `check_every` of them comes a traced run, which must agree again.
//
// A recording holds forward, backward and the launches that gather the gradients. The
// round and the step stay eager, so every guard works as before. What varies from call to call is
// read from the device: the inputs, the loss's factor, and whether gradients are added. The graph
// signals each bucket that is complete, so that another stream can send it while the rest runs.

#include <ATen/ops/empty_like.h>
#include <ATen/ops/zeros.h>
#include <lockstep/core/detail/hash.h>
#include <lockstep/core/detail/tensors.h>
#include <lockstep/core/detail/text.h>
#include <lockstep/ddp/detail/exchange.h>

#include <list>

#include "capture/observation.h"
#include "capture/recorder.h"
#include "plugin_impl.h"

namespace lockstep {
namespace {

using detail::Observation;
using detail::require;
using Tensors = std::vector<at::Tensor>;

/// So many fresh starts in a row without a replay rule capture out.
constexpr int kMostRestarts = 8;

constexpr const char* kChangeRemedy =
    "; a replay would repeat the old one, so pass whatever changes as an input tensor";

/// The graph for one set of input shapes, and its way there.
struct Graph {
  /// The body always reads these, and calls copy into them.
  Tensors inputs;
  std::int64_t runs = 0;
  std::optional<detail::Trace> trace{};
  std::int64_t traced_step = 0;
  bool proven = false;
  /// The step of each replay since then.
  std::vector<std::int64_t> unchecked{};

  std::function<void()> replay{};
  /// What a replay writes.
  Tensors outputs{};
  detail::Recorded gradients{};

  bool takes(const Tensors& given) const {
    return std::ranges::equal(inputs, given, [](const at::Tensor& own, const at::Tensor& other) {
      return own.sizes() == other.sizes() && own.scalar_type() == other.scalar_type();
    });
  }
};

Tensors detached(Tensors tensors) {
  for (at::Tensor& tensor : tensors) tensor = tensor.detach();
  return tensors;
}

Tensors copies_of(Tensors tensors) {
  for (at::Tensor& tensor : tensors) tensor = tensor.clone();
  return tensors;
}

}  // namespace

struct Capture::Impl {
  Impl(Plugin& of, Body given, const CaptureOptions& limits)
      : plugin(of),
        host(detail::PluginAccess::impl(of)),
        alive(host.alive),
        body(std::move(given)),
        options(limits),
        device(host.parameters.device()) {}

  Tensors run(const Tensors& inputs, const BackwardOptions& how, const CallSite& site);
  Tensors call_body(const Tensors& inputs, std::optional<Observation>& seen) const;
  std::uint64_t fingerprint() const;
  void restart();
  void refuse(const std::string& reason);
  Graph* find_graph(const Tensors& inputs);
  void judge(Graph& graph, Observation& seen);
  bool record(Graph& graph);
  void make_room();
  void run_for_recording(Graph& graph, const detail::Recorder::Mark& mark);
  Tensors replay(Graph& graph, const BackwardOptions& how, const CallSite& site);

  Plugin& plugin;
  detail::PluginAccess::Impl& host;
  std::weak_ptr<void> alive;
  Body body;
  CaptureOptions options;
  c10::Device device;
  std::string refusal;
  std::int64_t replays = 0;

  /// What the graphs were made for.
  std::optional<std::uint64_t> recorded_state;
  std::vector<std::function<bool()>> modes;
  int restarts = 0;
  bool logged_limit = false;
  std::unique_ptr<detail::Recorder> recorder;
  at::Tensor factor, overwrite;
  std::list<Graph> graphs;
};

Tensors Capture::Impl::call_body(const Tensors& inputs, std::optional<Observation>& seen) const {
  const Scope watch = seen ? seen->watch_forward() : Scope(nullptr);
  const c10::AutoGradMode grad_mode(true);
  Tensors outputs = body(inputs);
  require(!outputs.empty() && std::ranges::all_of(outputs, &at::Tensor::defined),
          "a captured body returned no tensor, or an undefined one; return the loss, followed by "
          "any metrics");
  return outputs;
}

/// Covers what the host may change between calls that a graph depends on.
std::uint64_t Capture::Impl::fingerprint() const {
  detail::Hash hash;
  const auto add = [&](const at::Tensor& tensor) {
    const void* data = tensor.has_storage() ? tensor.const_data_ptr() : nullptr;
    hash.add(reinterpret_cast<std::uintptr_t>(data)).add(tensor.requires_grad());
    if (const auto* master = detail::Master::of(tensor);
        master != nullptr && master->rest.defined())
      hash.add(detail::address_of(master->rest));
  };
  for (const auto& entry : host.parameters.parameters()) add(entry.tensor);
  for (const auto& entry : host.parameters.buffers()) add(entry.tensor);
  for (const at::Tensor& buffer : host.work.gradients.buffers()) add(buffer);
  for (const auto& is_training : modes) hash.add(is_training());
  return hash.add(host.work.layout.hash())
      .add(host.parameters.revision())
      .add(host.run.loads)
      .value();
}

void Capture::Impl::restart() {
  graphs.clear();
  if (++restarts > kMostRestarts) {
    return refuse(
        "the model keeps changing before it can be replayed; write to weights and buffers in "
        "place, and use one capture for each mix of train(), eval() and frozen parameters");
  }
  // A memory pool ends with its last graph.
  recorder = detail::make_recorder(device);
  if (const std::string obstacle = recorder->obstacle(); !obstacle.empty()) return refuse(obstacle);
  modes = detail::ModelScan(host.parameters.models()).modes;
  recorded_state = fingerprint();
}

void Capture::Impl::refuse(const std::string& reason) {
  refusal = reason;
  detail::log(host.world, "a captured body runs eagerly from now on, because " + reason);
}

/// Null if these inputs are to run eagerly.
Graph* Capture::Impl::find_graph(const Tensors& inputs) {
  if (refusal.empty() && host.work.layout.folds())
    refuse("a graph needs whole gradients, and shard_gradients keeps none");
  for (const std::size_t i : host.work.layout.managed()) {
    if (!refusal.empty() || !host.work.passes.has_host_hook(i)) continue;
    refuse(c10::str("'", host.parameters[i].name, "' has an autograd hook, which a replay would ",
                    "not call; remove it, or use on_gradients()"));
  }
  const auto is_stale = [](const Graph& graph) {
    return graph.proven && !graph.trace->is_intact();
  };
  if (refusal.empty() &&
      (recorded_state != fingerprint() || std::ranges::any_of(graphs, is_stale))) {
    restart();
  }
  if (!refusal.empty()) {
    graphs.clear();
    return nullptr;
  }
  auto graph =
      std::ranges::find_if(graphs, [&](const Graph& known) { return known.takes(inputs); });
  if (graph != graphs.end()) return &*graph;
  if (std::ssize(graphs) >= options.max_graphs) {
    if (!std::exchange(logged_limit, true)) {
      detail::log(
          host.world,
          c10::str("a captured body got more than max_graphs = ", options.max_graphs,
                   " sets of input shapes, and the others run eagerly; pad the inputs to fewer"));
    }
    return nullptr;
  }
  Tensors fixed;
  for (const at::Tensor& input : inputs) fixed.push_back(at::empty_like(input));
  return &graphs.emplace_back(Graph{std::move(fixed)});
}

/// After a traced run whose autograd graph is gone.
void Capture::Impl::judge(Graph& graph, Observation& seen) {
  const std::int64_t step = host.steps() + 1;
  std::string reason = seen.trace.obstacle();
  if (reason.empty()) reason = seen.find_stray_leaf(host.parameters, host.work.layout);
  if (reason.empty() && graph.trace && !graph.proven) {
    reason = seen.trace.change_since(*graph.trace);
    if (!reason.empty()) reason += kChangeRemedy;
    // Micro-batches of one step may agree on what changes with the step.
    graph.proven = step != graph.traced_step;
  }
  if (!reason.empty()) return refuse(reason);
  seen.trace.close();
  graph.trace = std::move(seen.trace);
  graph.traced_step = step;
  graph.unchecked.clear();
}

void Capture::Impl::run_for_recording(Graph& graph, const detail::Recorder::Mark& mark) {
  // On a CPU each replay comes here, and only the first stands for the recording.
  std::optional<Observation> seen;
  if (graph.outputs.empty()) seen.emplace(device);
  const Tensors outputs = call_body(graph.inputs, seen);
  const c10::AutoGradMode grad_mode(true);
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  detail::BackwardPasses::Pass pass{.root = outputs[0].sum() * factor};
  if (seen) pass.run = [&](const at::Tensor& root) { seen->run_backward(root, outputs[0]); };
  const bool overlaps = host.world.size() > 1 && host.replicas->overlaps();
  graph.gradients =
      host.work.passes.record(pass, overwrite.const_data_ptr<double>(), overlaps ? mark : nullptr);
  graph.outputs = detached(outputs);
  const std::string change = seen ? seen->trace.change_since(*graph.trace) : "";
  if (!change.empty()) refuse(change + kChangeRemedy);
}

/// Whether the graph can be replayed.
bool Capture::Impl::record(Graph& graph) {
  if (graph.replay) return true;
  if (!factor.defined()) {
    factor = at::zeros({}, at::dtype(c10::kDouble).device(device));
    overwrite = at::empty_like(factor);
  }
  try {
    graph.replay =
        recorder->record(std::bind_front(&Impl::run_for_recording, this, std::ref(graph)));
  } catch (const std::exception&) {
    // A failed recording may leave LibTorch's generator unusable, so going on eagerly is no remedy.
    refusal = "CUDA could not record it: " + detail::message_of(std::current_exception());
    throw Error("a body passed its checks, but " + refusal + "; run it without capture()");
  }
  if (!graph.replay) refuse("its graph does not fit in the GPU's memory");
  return refusal.empty();
}

/// Before an eager run. The graphs are then recorded again, with no new warm-up.
void Capture::Impl::make_room() {
  if (!recorder || !recorder->is_in_the_way()) return;
  for (Graph& graph : graphs) {
    graph.replay = nullptr;
    graph.outputs.clear();
    graph.gradients = {};
  }
  recorder = detail::make_recorder(device);
}

Tensors Capture::Impl::replay(Graph& graph, const BackwardOptions& how, const CallSite& site) {
  host.hooks.share_options();
  detail::BackwardPass pass{.loss = {}, .options = how};
  pass.replay = [&](double weight, bool overwrites) -> const detail::Recorded& {
    factor.fill_(weight);
    if (host.config.scaled) factor.copy_(host.engine.scaler.scale(factor));
    overwrite.fill_(overwrites ? 1 : 0);
    // Opening the round may have moved the slots, for a parameter that some rank has added.
    recorded_state == fingerprint() ? graph.replay() : run_for_recording(graph, {});
    return graph.gradients;
  };
  host.step.backward(pass, site);
  ++replays;
  graph.unchecked.push_back(host.steps() + 1);
  restarts = 0;
  // The next replay overwrites them, and metrics may be read later than that.
  return copies_of(graph.outputs);
}

Tensors Capture::Impl::run(const Tensors& inputs, const BackwardOptions& how,
                           const CallSite& site) {
  Graph* graph = nullptr;
  std::optional<Scope> on_stream;
  std::optional<Observation> seen;
  Tensors outputs;
  const bool replayed = plugin.forward([&] {
    // Near the limit of overflows, each gradient is looked at as it comes.
    if (how.samples != 0 && !host.work.passes.watching) graph = find_graph(inputs);
    if (graph != nullptr) {
      for (std::size_t k = 0; k < inputs.size(); ++k) graph->inputs[k].copy_(inputs[k]);
      if (graph->proven && std::ssize(graph->unchecked) < options.check_every && record(*graph)) {
        outputs = replay(*graph, how, site);
        return true;
      }
    }
    make_room();
    if (graph != nullptr) {
      on_stream.emplace(recorder->enter());
      if (graph->runs++ > 0 && refusal.empty()) seen.emplace(device);
    }
    outputs = call_body(graph != nullptr ? graph->inputs : inputs, seen);
    return false;
  });
  if (replayed) return outputs;
  if (seen && detail::has_inner_hooks(detail::nodes_below(detail::edges_of({outputs[0]}))))
    seen->trace.object(
        "its graph has an autograd hook or retain_grad(), which a replay would not call");
  const auto checked_backward = [&](const at::Tensor& root) {
    seen->run_backward(root, outputs[0]);
    const std::string change = graph->proven ? seen->trace.change_since(*graph->trace) : "";
    if (change.empty()) return;
    refusal = change + kChangeRemedy;
    throw UsageError(c10::str("a captured body has changed, so on a GPU steps ",
                              graph->unchecked.front(), " to ", graph->unchecked.back(),
                              " are in doubt: ", refusal));
  };
  seen ? plugin.scale_loss(outputs[0], checked_backward, how, site)
       : plugin.backward(outputs[0], how, site);
  outputs = detached(std::move(outputs));
  if (seen) judge(*graph, *seen);
  if (graph == nullptr) return outputs;
  // They may be views of the fixed inputs, and their memory is the recording stream's. That may
  // reuse it only once the host's stream has made the copies.
  on_stream.reset();
  Tensors copies = copies_of(outputs);
  on_stream.emplace(recorder->enter());
  return copies;
}

Capture::Capture(std::unique_ptr<Impl> impl) : impl_(std::move(impl)) {}
Capture::Capture(Capture&&) noexcept = default;
Capture& Capture::operator=(Capture&&) noexcept = default;
Capture::~Capture() = default;

Capture::Impl& Capture::impl() const {
  require(impl_ != nullptr, "this capture was moved from; use the one that it was moved to");
  return *impl_;
}

Tensors Capture::operator()(const Tensors& inputs, const BackwardOptions& options,
                            const CallSite& site) {
  Impl& self = impl();
  require(!self.alive.expired(), "this capture's plugin was detached or destroyed; make a new one");
  require(!options.retain_graph,
          "a captured pass cannot keep its graph; add the losses up inside the body");
  for (std::size_t k = 0; k < inputs.size(); ++k) {
    const at::Tensor& input = inputs[k];
    require(input.defined() && input.layout() == c10::kStrided && input.device() == self.device &&
                !input.requires_grad(),
            "input ", k, " of a captured pass must be a dense tensor on ", self.device,
            " that needs no gradient; move it there, and detach() it");
  }
  return self.run(inputs, options, site);
}

std::int64_t Capture::replays() const {
  return impl().replays;
}

const std::string& Capture::refusal() const {
  return impl().refusal;
}

Capture Plugin::capture(Capture::Body body, const CaptureOptions& options) {
  require(static_cast<bool>(body), "the body is an empty std::function; pass a callable");
  require(options.check_every >= 1 && options.max_graphs >= 1,
          "check_every and max_graphs must be 1 or more");
  return Capture(std::make_unique<Capture::Impl>(*this, std::move(body), options));
}

}  // namespace lockstep
