// The C++ options, from JSON objects with the same keys. All calls throw UsageError.
#pragma once

#include <lockstep/core/models.h>
#include <lockstep/plugin/options.h>
#include <lockstep/samplers/sampler_options.h>

namespace lockstep::c_api {

struct Attachment {
  PluginOptions options;
  std::unique_ptr<torch::optim::Optimizer> optimizer;
};

Attachment attachment_from(const char* text, const std::map<int, std::vector<at::Tensor>>& groups);
samplers::SamplerOptions sampler_options_from(const char* text);
SaveOptions save_options_from(const char* text);

}  // namespace lockstep::c_api
