// Trains the task of task.h, and resumes where there is a checkpoint.
//
//   test_trainer KEY=VALUE... [then KEY=VALUE...]...
//
// Each group is one run, and inherits the settings before it. Into the folder `out` go checkpoints,
// "log" with a line a step, and "raw.safetensors" with the parameters as the model holds them.
#include <lockstep/ddp/detail/forwarding_transport.h>
#include <lockstep/lockstep.h>
#include <lockstep/plugin/safetensors.h>
#include <sys/resource.h>
#include <torch/data/dataloader.h>
#include <torch/data/datasets/base.h>

#include <csignal>
#include <fstream>
#include <iomanip>
#include <iostream>
#include <thread>

#include "task.h"

#ifdef TRAINER_HAS_MPI
#include <mpi.h>
#endif

namespace {

using lockstep::samplers::DistributedSampler;

struct Settings {
  int64_t number(const std::string& key) const { return std::stoll(text.at(key)); }

  std::map<std::string, std::string> text = {
      {"out", "run"},        {"steps", "12"}, {"save_every", "0"}, {"level", "O0"},
      {"half", "bf16"},      {"width", "7"},  {"noisy", "0"},      {"shard", "0"},
      {"load", ""},          {"fault", ""},   {"fault_rank", "0"}, {"fault_step", "0"},
      {"fault_starts", "1"}, {"rescue", "0"}, {"background", "0"}, {"fault_delay", "0"},
      {"shares", "0"},       {"step_ms", "0"}};
};

struct Examples : torch::data::datasets::Dataset<Examples, at::Tensor> {
  explicit Examples(DistributedSampler given) : sampler(std::move(given)) {}
  at::Tensor get(size_t item) override {
    return lockstep::task::example(item, sampler.random(item));
  }
  std::optional<size_t> size() const override { return sampler.options().dataset_size; }
  DistributedSampler sampler;
};

int restart_count() {
  for (const char* name : {"LOCKSTEP_RESTART_COUNT", "TORCHELASTIC_RESTART_COUNT"}) {
    if (const char* count = std::getenv(name)) return std::stoi(count);
  }
  return 0;
}

// Kills this process a little after it begins to write a checkpoint, later at each restart.
void kill_while_saving(const std::filesystem::path& out, int64_t microseconds) {
  std::thread([out, microseconds] {
    for (;;) {
      for (const auto& entry : std::filesystem::directory_iterator(out)) {
        if (!entry.path().filename().string().starts_with(".lockstep-partial")) continue;
        std::this_thread::sleep_for(
            std::chrono::microseconds(microseconds + 600 * restart_count()));
        std::raise(SIGKILL);
      }
    }
  }).detach();
}

/// As when NCCL's abort never returns, and the host waits for its device.
struct Stuck : lockstep::detail::ForwardingTransport {
  explicit Stuck(std::shared_ptr<Transport> inner) { wrap(std::move(inner)); }
  void abort() override { std::this_thread::sleep_for(std::chrono::hours(1)); }
};

/// The one that this rank would get.
std::string own_gpu(const lockstep::World& world) {
  const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");
  return visible != nullptr ? std::string(1, visible[2 * static_cast<std::size_t>(world.rank())])
                            : std::to_string(world.rank());
}

void inject_fault(const Settings& settings, lockstep::Plugin& plugin) {
  if (settings.text.at("fault") == "bad_gpu" && plugin.steps() >= settings.number("fault_step") &&
      own_gpu(plugin.world()) == settings.text.at("fault_rank")) {
    std::raise(SIGKILL);
  }
  if (plugin.steps() != settings.number("fault_step") ||
      restart_count() >= settings.number("fault_starts")) {
    return;
  }
  const std::string& fault = settings.text.at("fault");
  const auto& world = plugin.world();
  const bool chosen = world.rank() == settings.number("fault_rank");
  const auto pause = [](int seconds) {
    std::this_thread::sleep_for(std::chrono::seconds(seconds));
  };
  if (fault == "slow_throw") {
    // The culprit takes longer to unwind than the launcher's grace.
    const lockstep::Scope unwinding([&] { pause(chosen ? 3 : 0); });
    world.on_main([] { throw std::runtime_error("the data is on fire"); });
  }
  if (fault == "stuck_abort" || fault == "kill_busy") {
    if (fault == "stuck_abort") {
      lockstep::detail::wrap_transport(world,
                                       [](auto inner) { return std::make_shared<Stuck>(inner); });
    }
    world.barrier();
    if (chosen) std::raise(SIGKILL);
    pause(fault == "stuck_abort" ? 3600 : 4);
  }
  if (!chosen) return;
  if (fault == "freeze_at_exit") std::atexit([] { std::raise(SIGSTOP); });
  if (fault == "kill") std::raise(SIGKILL);
  if (fault == "idle") pause(3600);
  if (fault == "freeze") std::raise(SIGSTOP);
  if (fault == "terminate") std::raise(SIGTERM);
  if (fault == "throw") throw std::runtime_error("the data is on fire");
  if (fault == "save_alone") plugin.save(settings.text.at("out"));
  if (fault == "export_alone") plugin.export_weights("exported.safetensors");
  if (fault == "kill_saving")
    kill_while_saving(settings.text.at("out"), settings.number("fault_delay"));
  if (fault == "full_disk") {
    std::signal(SIGXFSZ, SIG_IGN);
    const rlimit limit{2000, 2000};
    ::setrlimit(RLIMIT_FSIZE, &limit);
  }
}

lockstep::PluginOptions plugin_options(const Settings& settings) {
  lockstep::PluginOptions options{.opt_level = lockstep::parse_opt_level(settings.text.at("level")),
                                  .shard_optimizer = settings.number("shard") != 0,
                                  .shares = settings.number("shares")};
  if (options.opt_level == lockstep::OptLevel::O0) return options;
  options.half_dtype = settings.text.at("half") == "fp16" ? torch::kHalf : torch::kBFloat16;
  // The scale then both grows and overflows within a few steps.
  if (options.half_dtype == torch::kHalf) {
    options.loss_scale = {.initial = 4096, .growth_factor = 4, .growth_interval = 3};
  }
  return options;
}

void restore(const Settings& settings, lockstep::Plugin& plugin) {
  plugin.resume(settings.text.at("out"));
  if (settings.text.at("load").empty()) return;
  try {
    plugin.load(settings.text.at("load"));
  } catch (const lockstep::CheckpointError& error) {
    std::cout << "refused: " + std::string(error.what()) + "\n" << std::flush;
  }
}

void train(const lockstep::World& world, const Settings& settings) {
  const std::filesystem::path out = settings.text.at("out");
  std::filesystem::create_directories(out);
  torch::manual_seed(0);
  lockstep::task::Learner learner(settings.number("width"), settings.number("noisy") != 0,
                                  world.device());
  auto data = lockstep::task::kData;
  data.rank = world.rank();
  data.world_size = world.size();
  DistributedSampler sampler(data);
  const auto loader = torch::data::make_data_loader(Examples(sampler), sampler,
                                                    torch::data::DataLoaderOptions().workers(2));
  lockstep::Plugin plugin(world, learner.net, learner.optimizer, plugin_options(settings));
  plugin.add_scheduler(learner.schedule);
  plugin.add_sampler(sampler);
  restore(settings, plugin);
  if (settings.number("rescue") != 0) plugin.rescue_to(out);

  const auto done = [&] {
    return plugin.steps() >= settings.number("steps") || plugin.stop_requested();
  };
  while (!done()) {
    for (auto& batch : sampler.batches(*loader)) {
      at::Tensor loss = at::zeros({});
      if (batch.data) {
        const auto input = plugin.cast_input(torch::stack(*batch.data).to(world.device()));
        loss = plugin.forward([&] { return learner.net.loss(input); });
        plugin.backward(loss, {.samples = batch.samples});
      }
      const double mean = world.mean(loss.item<double>(), batch.samples);
      const auto result = plugin.step();
      if (result.accumulating()) continue;
      std::this_thread::sleep_for(std::chrono::milliseconds(settings.number("step_ms")));
      if (world.is_main()) {
        std::ofstream(out / "log", std::ios::app)
            << result.step() << ' ' << std::setprecision(17) << mean << ' ' << result.loss_scale()
            << (result.skipped() ? " skipped\n" : " applied\n");
      }
      inject_fault(settings, plugin);
      const int64_t every = settings.number("save_every");
      if (every > 0 && plugin.steps() % every == 0)
        plugin.save(out, {.background = settings.number("background") != 0});
      if (done()) break;
    }
  }

  plugin.save(out);
  if (world.is_main()) {
    lockstep::StateDict raw;
    for (const auto& one : learner.net.named_parameters()) {
      const at::Tensor& weight = one.value();
      raw.tensors[one.key()] = at::from_blob(weight.data_ptr(), weight.sizes(), weight.options());
    }
    lockstep::write_safetensors(out / "raw.safetensors", raw);
  }
  std::cout << "rank " + std::to_string(world.rank()) + " of " + std::to_string(world.size()) +
                   " ended at step " + std::to_string(plugin.steps()) + "\n"
            << std::flush;
  if (settings.text.at("fault") == "freeze_at_end" &&
      world.rank() == settings.number("fault_rank")) {
    std::raise(SIGSTOP);
  }
}

/// With TRAINER_USES_MPI set, it is an MPI program, whose ranks count from the other end.
lockstep::WorldOptions world_options() {
#ifdef TRAINER_HAS_MPI
  if (std::getenv("TRAINER_USES_MPI") != nullptr) {
    MPI_Init(nullptr, nullptr);
    std::atexit([] { MPI_Finalize(); });
    int rank = 0;
    int size = 0;
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    return lockstep::WorldOptions::from_peers(
        size - 1 - rank, size, [size](void* data, std::size_t bytes, int root) {
          MPI_Bcast(data, static_cast<int>(bytes), MPI_BYTE, size - 1 - root, MPI_COMM_WORLD);
        });
  }
#endif
  return lockstep::WorldOptions::from_env();
}

}  // namespace

int main(int argc, char** argv) {
  try {
    auto options = world_options();
    const char* device = std::getenv("LOCKSTEP_TEST_DEVICE");
    options.device = c10::Device(device != nullptr ? device : "cpu");
    const lockstep::World world(options);
    world.stop_on_signals();
    if (options.broadcast) {
      std::cout << c10::str("rank ", world.rank(), " is local rank ", world.local_rank(), "\n");
    }
    Settings settings;
    for (const std::string& word : std::vector<std::string>(argv + 1, argv + argc)) {
      if (word == "then") {
        train(world, settings);
      } else {
        settings.text.at(word.substr(0, word.find('='))) = word.substr(word.find('=') + 1);
      }
    }
    train(world, settings);
    return 0;
  } catch (const std::exception& error) {
    std::cerr << "error: " + std::string(error.what()) + "\n";
    return 1;
  }
}
