#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <lockstep/core/detail/hash.h>
#include <lockstep/core/detail/message.h>
#include <lockstep/ddp/detail/random_streams.h>
#include <torch/csrc/autograd/graph_task.h>
#include <torch/library.h>

#include <atomic>
#include <set>
#include <unordered_set>

#include "random/gpu_counter.h"

namespace lockstep::detail {
namespace {

/// The seed that a forward's stream reports, by which a state is known to be one.
constexpr std::uint64_t kForwardSeed = 0x4C6F636B73746570;
constexpr std::uint32_t kUnreadBits = 0x7FFFFFFF;
constexpr std::uint64_t kGpuRange = std::uint64_t{1} << 44U;

/// The CPU generator's mutex guards this too.
struct Process {
  int users = 0;
  int rank = 0;
  c10::Device device = c10::kCPU;
  std::optional<std::uint64_t> own_seed{};
  std::atomic<int> open_scopes = 0;
  std::weak_ptr<std::function<Scope()>> dropout_route{};
  /// The states from which the latest forwards have switched, and those before them.
  std::array<std::unordered_set<std::uint64_t>, 2> starts{};

  void note_start(std::uint64_t key) {
    constexpr std::size_t kMostStarts = 1 << 15;
    if (starts[0].size() == kMostStarts) starts[1] = std::exchange(starts[0], {});
    starts[0].insert(key);
  }
  bool has_started(std::uint64_t key) const {
    return starts[0].contains(key) || starts[1].contains(key);
  }
  bool switches_from(std::uint64_t seed) const {
    return users > 0 && seed != own_seed && seed != kForwardSeed;
  }
};

Process& this_process() {
  static Process process;
  return process;
}

at::CPUGeneratorImpl& cpu_generator() {
  return *at::detail::getDefaultCPUGenerator().get<at::CPUGeneratorImpl>();
}

struct CpuState {
  at::mt19937 engine;
  std::optional<float> float_normal{};
  std::optional<double> double_normal{};

  std::uint64_t key() const {
    const at::mt19937_data_pod data = engine.data();
    return Hash().add(data.next_).add(hash_all(std::span(data.state_).first(4))).value();
  }
  std::uint32_t forwards() const { return engine.data().state_[0] & kUnreadBits; }
  void set_forwards(std::uint32_t count) {
    at::mt19937_data_pod data = engine.data();
    data.state_[0] = (data.state_[0] & ~kUnreadBits) | (count & kUnreadBits);
    engine.set_data(data);
  }
  static CpuState of(at::CPUGeneratorImpl& generator) {
    return {generator.engine(), generator.next_float_normal_sample(),
            generator.next_double_normal_sample()};
  }
  void put_into(at::CPUGeneratorImpl& generator) const {
    generator.set_engine(engine);
    generator.set_next_float_normal_sample(float_normal);
    generator.set_next_double_normal_sample(double_normal);
  }
};

/// LibTorch's own seeding takes only 32 bits, so streams would repeat within 100,000 forwards.
CpuState stream_from(std::uint64_t key) {
  at::mt19937 engine;
  at::mt19937_data_pod data = engine.data();
  for (std::uint32_t& word : data.state_) {
    // SplitMix64.
    std::uint64_t mixed = key += 0x9E3779B97F4A7C15;
    mixed = (mixed ^ (mixed >> 30U)) * 0xBF58476D1CE4E5B9;
    word = ((mixed ^ (mixed >> 27U)) * 0x94D049BB133111EB) >> 32U;
  }
  data.seed_ = kForwardSeed;
  data.left_ = 1;
  data.next_ = 0;
  engine.set_data(data);
  return {engine};
}

bool in_backward() {
  return torch::autograd::get_current_graph_task_id() >= 0;
}

enum class Extent : std::uint8_t { scope, one_operator };

Scope switch_generators(Extent extent) {
  at::CPUGeneratorImpl& generator = cpu_generator();
  const std::scoped_lock lock(generator.mutex_);
  Process& process = this_process();
  const bool recomputes = in_backward();
  if (!process.switches_from(generator.current_seed()) || (process.open_scopes > 0 && !recomputes))
    return Scope(nullptr);
  CpuState outer = CpuState::of(generator);
  const auto gpu = gpu_counter(process.device);

  // A recomputation has set an earlier state, perhaps on one device alone. It switches only where
  // its forward did.
  const Hash kind = Hash().add(static_cast<std::uint64_t>(extent));
  const std::uint64_t on_cpu = Hash(kind).add(outer.key()).value();
  const std::uint64_t on_gpu = gpu ? Hash(kind).add(gpu->seed).add(gpu->offset).value() : on_cpu;
  if (recomputes && !process.has_started(on_cpu) && !process.has_started(on_gpu))
    return Scope(nullptr);
  process.note_start(on_cpu);
  process.note_start(on_gpu);

  const std::uint64_t shift = gpu && gpu->offset < kGpuRange ? process.rank * kGpuRange : 0;
  if (gpu) set_gpu_counter(process.device, {gpu->seed, gpu->offset + shift});
  stream_from(Hash().add(process.rank).add(outer.key()).value()).put_into(generator);
  return Scope([&generator, &process, outer, gpu, shift]() mutable {
    const std::scoped_lock at_end(generator.mutex_);
    const bool was_seeded = generator.current_seed() != kForwardSeed;
    if (was_seeded || generator.engine().data().next_ > 0) outer.set_forwards(outer.forwards() + 1);
    outer.put_into(generator);
    const auto now = gpu ? gpu_counter(process.device) : std::nullopt;
    if (!now) return;
    const bool went_on = !was_seeded && now->seed == gpu->seed && now->offset >= shift;
    // Offsets count in fours.
    set_gpu_counter(process.device, {gpu->seed, went_on ? now->offset - shift : gpu->offset + 4});
  });
}

void call_on_own_stream(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto route = this_process().dropout_route.lock();
  const Scope own = route ? (*route)() : switch_generators(Extent::one_operator);
  op.callBoxedForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd, *stack);
}

/// These are all that a loop without precision scopes shows of its forwards' noise.
void watch_dropout() {
  static const auto libraries = [] {
    const std::set<std::string> others{"aten::rrelu",
                                       "aten::rrelu_",
                                       "aten::lstm",
                                       "aten::gru",
                                       "aten::rnn_tanh",
                                       "aten::rnn_relu",
                                       "aten::scaled_dot_product_attention"};
    std::array both{MAKE_TORCH_LIBRARY_IMPL(aten, AutogradCPU),
                    MAKE_TORCH_LIBRARY_IMPL(aten, AutogradCUDA)};
    c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
    for (const c10::OperatorName& full : dispatcher.getAllOpNames()) {
      const std::string& name = full.name;
      const bool drops =
          name.starts_with("aten::") && (name.ends_with("dropout") || name.ends_with("dropout_"));
      const auto op = drops || others.contains(name) ? dispatcher.findSchema(full) : std::nullopt;
      if (!op || !op->hasKernelForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd))
        continue;
      for (torch::Library& library : both) {
        library.impl(c10::toString(full).c_str(),
                     torch::CppFunction::makeFromBoxedFunction<&call_on_own_stream>());
      }
    }
    return both;
  }();
}

}  // namespace

Scope keep_streams_apart(const World& world) {
  if (world.size() == 1) return Scope(nullptr);
  compare_seeds(world);
  watch_dropout();
  const std::scoped_lock lock(cpu_generator().mutex_);
  Process& process = this_process();
  ++process.users;
  process.rank = world.rank();
  process.device = world.device();
  return Scope([] {
    const std::scoped_lock at_end(cpu_generator().mutex_);
    --this_process().users;
  });
}

Scope own_stream() {
  auto switched = std::make_shared<Scope>(switch_generators(Extent::scope));
  ++this_process().open_scopes;
  return Scope([switched] { --this_process().open_scopes; });
}

struct KeyedStream::State {
  /// With the default generators.
  void swap() {
    const CpuState other = CpuState::of(cpu_generator());
    std::exchange(cpu, other).put_into(cpu_generator());
    if (const auto now = gpu_counter(device)) set_gpu_counter(device, std::exchange(gpu, *now));
  }

  CpuState cpu;
  GpuCounter gpu;
  c10::Device device;
  bool is_entered = false;
};

KeyedStream::KeyedStream(std::uint64_t key, c10::Device device)
    : state_(std::make_shared<State>(State{stream_from(key), {key, 0}, device})) {}

Scope KeyedStream::enter() const {
  const std::scoped_lock lock(cpu_generator().mutex_);
  if (state_->is_entered || cpu_generator().current_seed() == kForwardSeed) return Scope(nullptr);
  state_->swap();
  state_->is_entered = true;
  return Scope([state = state_] {
    const std::scoped_lock at_end(cpu_generator().mutex_);
    state->is_entered = false;
    state->swap();
  });
}

Scope route_dropout(std::function<Scope()> enter) {
  watch_dropout();
  const auto route = std::make_shared<std::function<Scope()>>(std::move(enter));
  return Scope([route, earlier = std::exchange(this_process().dropout_route, route)] {
    if (this_process().dropout_route.lock() == route) this_process().dropout_route = earlier;
  });
}

std::pair<std::uint64_t, std::uint64_t> generators_progress(c10::Device device) {
  const std::scoped_lock lock(cpu_generator().mutex_);
  const std::uint64_t offset = gpu_counter(device).value_or(GpuCounter()).offset;
  return {cpu_generator().current_seed(),
          Hash().add(CpuState::of(cpu_generator()).key()).add(offset).value()};
}

std::optional<std::uint64_t> own_seed() {
  const std::scoped_lock lock(cpu_generator().mutex_);
  return this_process().own_seed;
}

void set_own_seed(std::optional<std::uint64_t> seed) {
  const std::scoped_lock lock(cpu_generator().mutex_);
  this_process().own_seed = seed;
}

bool compare_seeds(const World& world) {
  using Seeds = std::pair<std::uint64_t, std::uint64_t>;
  const Seeds own{cpu_generator().current_seed(),
                  at::globalContext().defaultGenerator(world.device()).current_seed()};
  std::set<std::uint64_t> of_cpus, of_devices;
  for (const std::string& message : world.all_gather(to_message(own))) {
    const auto [cpu, device] = from_message<Seeds>(message);
    of_cpus.insert(cpu);
    of_devices.insert(device);
  }
  const bool all_differ =
      std::ssize(of_cpus) == world.size() && std::ssize(of_devices) == world.size();
  set_own_seed(all_differ ? std::optional(own.first) : std::nullopt);
  return of_cpus.size() == 1 && own.first != kForwardSeed;
}

std::optional<std::vector<std::int64_t>> stream_position() {
  at::CPUGeneratorImpl& generator = cpu_generator();
  const std::scoped_lock lock(generator.mutex_);
  if (!this_process().switches_from(generator.current_seed())) return std::nullopt;
  const auto offset = gpu_counter(this_process().device).value_or(GpuCounter()).offset;
  return std::vector<std::int64_t>{CpuState::of(generator).forwards(),
                                   static_cast<std::int64_t>(offset)};
}

void set_stream_position(const std::vector<std::int64_t>& position) {
  at::CPUGeneratorImpl& generator = cpu_generator();
  const std::scoped_lock lock(generator.mutex_);
  CpuState state = CpuState::of(generator);
  state.set_forwards(static_cast<std::uint32_t>(position[0]));
  state.put_into(generator);
  if (const auto gpu = gpu_counter(this_process().device))
    set_gpu_counter(this_process().device, {gpu->seed, static_cast<std::uint64_t>(position[1])});
}

}  // namespace lockstep::detail
