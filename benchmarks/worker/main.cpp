// The C++ side of the benchmarks. It speaks the protocol in ../contenders.py.

#include <ATen/Context.h>
#include <ATen/DeviceAccelerator.h>
#include <ATen/ops/ones.h>
#include <lockstep/training/lamb.h>
#include <sys/resource.h>
#include <torch/cuda.h>
#include <torch/optim/adam.h>
#include <torch/optim/rmsprop.h>

#include <chrono>
#include <fstream>
#include <iostream>
#include <nlohmann/json.hpp>

#include "worker/workload.h"

namespace lockstep::benchmarks {

double now(c10::Device device) {
  if (device.is_cuda()) torch::cuda::synchronize(device.index());
  return Seconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

double own_count(const char* file, const std::string& key) {
  std::ifstream lines(std::string("/proc/self/") + file);
  double count = 0;
  for (std::string word; lines >> word && word != key;) {
  }
  lines >> count;
  return count;
}

double peak_in(const std::function<void()>& action) {
  std::ofstream("/proc/self/clear_refs") << 5;
  action();
  return 1024 * own_count("status", "VmHWM:");
}

World make_world(const Job& job) {
  auto options = WorldOptions::from_env();
  options.device = job.device;
  options.log = [](const std::string& /*line*/) {};
  return World(options);
}

std::shared_ptr<reference_models::Vocoder> make_model(const Job& job) {
  auto model = reference_models::make_vocoder(job.model);
  model->mark_initialized();
  model->recomputes = job.recompute;
  model->to(job.device);
  return model;
}

std::shared_ptr<torch::nn::Module> make_tiny_tensors(const Job& job) {
  auto model = std::make_shared<torch::nn::Module>();
  for (std::int64_t i = 0; i < job.tensors; ++i) {
    model->register_parameter("p" + std::to_string(i), at::ones({16}, job.device));
  }
  return model;
}

std::unique_ptr<torch::optim::Optimizer> make_optimizer(const Job& job,
                                                        const torch::nn::Module& model) {
  if (job.optimizer == "lamb") return std::make_unique<optim::Lamb>(model.parameters(), job.lr);
  if (job.optimizer == "rmsprop")
    return std::make_unique<torch::optim::RMSprop>(model.parameters(), job.lr);
  return std::make_unique<torch::optim::Adam>(model.parameters(), job.lr);
}

namespace {

std::unique_ptr<Workload> make_workload(const nlohmann::json& settings) {
  Job job{.device = c10::Device(settings.at("device").get<std::string>()),
          .stock = settings.at("side") == "libtorch",
          .half = settings.value("half", false),
          .scaled = settings.value("scaled", false),
          .sharded = settings.value("sharded", false),
          .shard_gradients = settings.value("shard_gradients", false),
          .recompute = settings.value("recompute", false),
          .compact_masters = settings.value("compact_masters", false),
          .compact_moments = settings.value("compact_moments", false),
          .optimizer = settings.value("optimizer", "adam"),
          .queued = settings.value("queued", false),
          .capture = settings.value("capture", false),
          .overlap = settings.value("overlap", false),
          .count = settings.value("count", false),
          .marked = settings.value("marked", false),
          .blocking = settings.value("blocking", false),
          .kept = settings.value("kept", 0L),
          .folder = settings.value("folder", ""),
          .rescue = settings.value("rescue", ""),
          .lr = settings.at("lr"),
          .shares = settings.value("shares", 0L),
          .accumulation_steps = settings.value("accumulation_steps", 1L),
          .clips = settings.value("batch", 1L),
          .frames = settings.value("frames", 0L),
          .width = settings.value("width", 8L),
          .tensors = settings.value("tensors", 0L),
          .elements = settings.value("elements", 0L),
          .store = settings.value("store", "")};
  if (settings.contains("model")) {
    const auto& model = settings["model"];
    job.model = {
        .flows = model.at("flows"), .layers = model.at("layers"), .width = model.at("width")};
    if (model.contains("blocks")) {
      job.model.blocks = model["blocks"];
      job.model.split_every = model.at("split_every");
    } else {
      job.model.architecture = reference_models::Architecture::WaveGlow;
    }
  }
  const std::map<std::string, decltype(&make_tail)> makers{
      {"tail", make_tail},
      {"step", job.stock ? make_stock_step : make_step},
      {"stock_layers", make_stock_layers},
      {"bookkeeping", make_bookkeeping},
      {"state", make_state},
      {"traffic", make_traffic},
      {"saves", make_saves},
      {"restart", make_restart},
      {"bandwidth", make_bandwidth},
      {"products", make_products},
      {"checksums", make_checksums}};
  return makers.at(settings.at("workload"))(job);
}

double peak_bytes(c10::Device device) {
  if (device.is_cuda()) {
    return static_cast<double>(
        at::accelerator::getDeviceStats(device.index()).allocated_bytes[0].peak);
  }
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  return static_cast<double>(usage.ru_maxrss) * 1024;
}

void serve(const nlohmann::json& settings) {
  const c10::Device device(settings.at("device").get<std::string>());
  // On a GPU, PyTorch's convolutions use TF32 by default. Ours are matrix products, which do not.
  at::globalContext().setAllowTF32CuBLAS(true);
  const auto workload = make_workload(settings);
  for (std::string request; std::getline(std::cin, request);) {
    Sample sample = workload->sample();
    sample["peak_bytes"] = peak_bytes(device);
    std::cout << nlohmann::json(sample) << std::endl;
  }
}

}  // namespace
}  // namespace lockstep::benchmarks

int main(int argc, char** argv) {
  if (argc != 2) {
    std::cerr
        << "lockstep-bench-worker takes one job as JSON. Run `make bench`, which starts it.\n";
    return 2;
  }
  try {
    lockstep::benchmarks::serve(nlohmann::json::parse(argv[1]));
  } catch (const std::exception& error) {
    std::cerr << "lockstep-bench-worker: " << error.what() << '\n';
    return 1;
  }
}
