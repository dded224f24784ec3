#include "training/batches.h"

#include <ATen/Parallel.h>
#include <lockstep/checkpoint/detail/memory_room.h>
#include <lockstep/core/detail/pinned.h>

#include <torch/data/dataloader.h>
#include <torch/data/datasets/base.h>

#include <sstream>

namespace lockstep::vocoder {
namespace {

using reference_models::Example;

/// An epoch repeats a small corpus to at least this many batches, with a new crop each time.
/// Otherwise a batch could not be filled, and the loader would drain every few steps.
constexpr int64_t kLeastBatchesPerEpoch = 64;

int64_t epoch_size(const Corpus& corpus, int64_t batch_size) {
  const auto clips = static_cast<int64_t>(corpus.training_size());
  return (kLeastBatchesPerEpoch * batch_size + clips - 1) / clips * clips;
}

class Crops : public torch::data::datasets::Dataset<Crops, Example> {
 public:
  Crops(const Corpus& corpus, samplers::DistributedSampler sampler)
      : corpus_(&corpus), sampler_(std::move(sampler)) {}

  Example get(size_t item) override {
    return corpus_->training_example(item, sampler_.random(item)());
  }
  std::optional<size_t> size() const override { return sampler_.options().dataset_size; }

 private:
  const Corpus* corpus_;
  samplers::DistributedSampler sampler_;
};

/// Collective. All ranks have equally many `facts`, and refuse the first that differs.
void require_alike(const World& world, const std::vector<std::string>& facts, const char* remedy) {
  const auto all = world.all_gather(c10::Join("\n", facts));
  for (std::size_t rank = 1; rank < all.size(); ++rank) {
    std::istringstream main(all[0]), other(all[rank]);
    for (std::string a, b; std::getline(main, a) && std::getline(other, b);) {
      if (a == b) continue;
      throw UsageError(c10::str("rank 0 has ", a, ", but rank ", rank, " has ", b, "; ", remedy));
    }
  }
}

/// Collective. Building such a model would take minutes, and end in a kill or an allocator's error.
void require_memory(const World& world, const Settings& s) {
  // The least that a parameter takes on the host, in bytes.
  double each = 4;
  if (world.device().is_cpu()) {
    const double parts = s.shard_optimizer || s.shard_gradients ? world.size() : 1;
    const double moments = s.optimizer == "adam" || s.optimizer == "lamb" ? 2 : 1;
    each += 2 + moments * (s.compact_moments ? 1 : 4) / parts;
  }
  const double model = each * static_cast<double>(s.shape.parameters());
  // Rank 0 starts with a forward of the whole batch, which holds the upsampled mel at least twice.
  const bool is_folded = s.shape.upsampling == reference_models::Upsampling::fixed;
  const double batch = !world.device().is_cpu()
                           ? 0
                           : static_cast<double>(s.batch_size * s.frames * s.shape.audio.hop) *
                                 static_cast<double>(s.shape.mels * 4) /
                                 static_cast<double>(is_folded ? s.shape.group : 1);
  const double bytes = model + (world.is_main() ? batch : 0);
  if (detail::all_have_room(world, std::llround(bytes), {})) return;
  throw UsageError(c10::str(
      "the model needs over ", fixed(model / 1e9, 1), " GB on each rank, and a batch over ",
      fixed(batch / 1e9, 1), " GB, which is more memory than is free; give ",
      batch > model ? "a lower --batch-size or fewer --frames"
                    : "a lower --width, fewer ranks, --compact-moments or --shard-optimizer"));
}

}  // namespace

std::unique_ptr<Corpus> open_corpus(const World& world, const Settings& settings, Log log) {
  require_alike(world, shared_options(settings),
                "start all ranks with the same options, and give each run its own MASTER_PORT");
  require_memory(world, settings);
  // As the plugin will, but the data and the first weights round by it too, even for a GPU.
  if (settings.shares > 0) at::set_num_threads(1);
  const auto section = world.long_section("screening the data");
  const auto sum = [&](const at::Tensor& values) {
    world.all_reduce(values);
    return values;
  };
  const CorpusOptions options{.data = settings.data,
                              .frames = settings.frames,
                              .held_out = settings.held_out,
                              .pairs = settings.pairs,
                              .mel_data = settings.mel_data};
  auto corpus = std::make_unique<Corpus>(options, settings.shape, std::move(log),
                                         ScreeningTeam{world.rank(), world.size(), sum});
  require_alike(world, {c10::str("clips with the fingerprint ", corpus->fingerprint())},
                "give every rank the same files under --data");
  return corpus;
}

Batches::Batches(const Corpus& corpus, const Settings& settings, int rank, int ranks)
    : corpus_(&corpus),
      workers_(settings.workers),
      sampler_({.dataset_size = epoch_size(corpus, settings.batch_size),
                .global_batch_size = settings.batch_size,
                .rank = rank,
                .world_size = ranks,
                .seed = static_cast<uint64_t>(settings.seed),
                .remainder = samplers::Remainder::drop}) {}

void Batches::feed(const std::function<bool(const Examples&)>& use) {
  const auto loader = torch::data::make_data_loader(
      Crops(*corpus_, sampler_), sampler_, torch::data::DataLoaderOptions().workers(workers_));
  try {
    while (true) {
      for (auto& batch : sampler_.batches(*loader)) {
        if (!use(batch.data.value_or(Examples{}))) return;
      }
    }
  } catch (const torch::data::WorkerException& error) {
    std::rethrow_exception(error.original_exception);
  }
}

Examples Batches::crops(int64_t step, uint64_t variation) const {
  const auto [epoch, index] = std::div(step - 1, sampler_.batches_per_epoch());
  Examples examples;
  for (const size_t item : sampler_.global_batch(epoch, index)) {
    examples.push_back(corpus_->training_example(item, sampler_.random(item, epoch)() + variation));
  }
  return examples;
}

Example stack(std::span<const Example> examples, c10::Device device) {
  std::vector<at::Tensor> audio, mel;
  for (const Example& example : examples) {
    audio.push_back(example.audio);
    mel.push_back(example.mel);
  }
  const auto upload = [&](const std::vector<at::Tensor>& parts) {
    std::vector shape = parts[0].sizes().vec();
    shape.insert(shape.begin(), std::ssize(parts));
    // A copy from pageable memory may wait for the device.
    auto staged = detail::pinned_for(device, shape, parts[0].scalar_type());
    return at::stack_out(staged, parts).to(device, /*non_blocking=*/true);
  };
  return {upload(audio), upload(mel)};
}

}  // namespace lockstep::vocoder
