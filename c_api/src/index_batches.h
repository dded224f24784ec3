#pragma once

#include <lockstep/samplers/distributed_sampler.h>
#include <torch/data/dataloader.h>
#include <torch/data/datasets/base.h>

namespace lockstep::c_api {

/// A loop over DistributedSampler::batches() that is taken one call at a time.
class IndexBatches {
 public:
  explicit IndexBatches(const samplers::SamplerOptions& options)
      : sampler(options), loader_(torch::data::make_data_loader(Indices(), sampler, {})) {}

  /// Null at the end of an epoch.
  const std::vector<std::int64_t>* next() {
    loop_ ? void(++loop_->place) : void(loop_.emplace(*this));
    if (loop_->place == std::default_sentinel) {
      end_loop();
      return nullptr;
    }
    items_ = (*loop_->place).data.value_or(std::vector<std::int64_t>());
    return &items_;
  }
  void end_loop() { loop_.reset(); }

  samplers::DistributedSampler sampler;

 private:
  struct Indices : torch::data::datasets::BatchDataset<Indices, std::vector<std::int64_t>> {
    std::vector<std::int64_t> get_batch(c10::ArrayRef<std::size_t> items) override {
      return {items.begin(), items.end()};
    }
    std::optional<std::size_t> size() const override { return std::nullopt; }
  };
  using Loader = torch::data::StatelessDataLoader<Indices, samplers::DistributedSampler>;

  struct Loop {
    explicit Loop(IndexBatches& owner) : batches(owner.sampler.batches(*owner.loader_)) {}

    samplers::Batches<Loader> batches;
    samplers::Batches<Loader>::Iterator place = batches.begin();
  };

  std::unique_ptr<Loader> loader_;
  std::optional<Loop> loop_;
  std::vector<std::int64_t> items_;
};

}  // namespace lockstep::c_api
