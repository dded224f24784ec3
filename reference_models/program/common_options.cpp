#include "common_options.h"

#include <lockstep/core/error.h>
#include <torch/cuda.h>

#include "config_file.h"

namespace lockstep::vocoder {

std::optional<c10::DeviceType> take_device(Arguments& arguments) {
  const std::string name = lowercase(arguments.take("device").value_or("auto"));
  if (name == "auto") return std::nullopt;
  if (name == "cpu") return c10::kCPU;
  if (name != "cuda") throw UsageError("--device is '" + name + "'; choose auto, cpu or cuda");
  if (!torch::cuda::is_available())
    throw UsageError("--device is cuda, but there is no usable GPU");
  return c10::kCUDA;
}

c10::DeviceType or_best(std::optional<c10::DeviceType> device) {
  return device.value_or(torch::cuda::is_available() ? c10::kCUDA : c10::kCPU);
}

bool take_flag(Arguments& arguments, const std::string& name) {
  const auto value = arguments.take(name);
  return value && parse_flag(name, *value);
}

OptionValues take_settings(Arguments& arguments) {
  const auto config = arguments.take("config");
  OptionValues values = arguments.options;
  if (config) values.merge(read_config(*config));
  return values;
}

}  // namespace lockstep::vocoder
