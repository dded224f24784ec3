#include "json_options.h"

#include <lockstep/core/detail/text.h>
#include <lockstep/lockstep.h>

#include <nlohmann/json.hpp>

namespace lockstep::c_api {
namespace {

using detail::require;
using Json = nlohmann::json;

Json parsed(const char* text) {
  const auto limit_depth = [](int depth, Json::parse_event_t, const Json&) {
    require(depth <= 4, "the options are nested too deeply");
    return true;
  };
  try {
    return Json::parse(text, limit_depth);
  } catch (const Json::exception& error) {
    throw UsageError(c10::str("the options are no JSON: ", error.what()));
  }
}

/// Fills in fields from an object, all of whose keys must be asked for.
class Fields {
 public:
  explicit Fields(const Json& object) : object_(object) {
    require(object.is_object(), "options are a JSON object, such as {}");
  }

  const Json* find(const std::string& key) {
    known_.push_back(key);
    return object_.contains(key) ? &object_[key] : nullptr;
  }

  template <typename Field>
  Fields& take(const std::string& key, Field& field) {
    if (const Json* value = find(key)) read(key, *value, field);
    return *this;
  }

  /// Returns the value of the name that the object gives.
  template <typename Value>
  std::optional<Value> choose(const std::string& key, const std::map<std::string, Value>& choices) {
    const Json* value = find(key);
    if (value == nullptr) return std::nullopt;
    std::vector<std::string> names;
    for (const auto& [name, choice] : choices) {
      if (*value == name) return choice;
      names.push_back(name);
    }
    throw UsageError(c10::str("'", key, "' is one of ", c10::Join(", ", names)));
  }

  void finish() const {
    for (const auto& item : object_.items()) {
      require(std::ranges::count(known_, item.key()) > 0, "there is no option '", item.key(),
              "' here; there are ", c10::Join(", ", known_));
    }
  }

 private:
  template <typename Field>
  static void read(const std::string& key, const Json& value, Field& field) {
    if constexpr (std::is_same_v<Field, bool>) {
      require(value.is_boolean(), "'", key, "' is true or false");
    } else if constexpr (std::is_integral_v<Field>) {
      require(value.is_number_unsigned() && std::in_range<Field>(value.get<std::uint64_t>()), "'",
              key, "' takes whole numbers, written with digits alone, up to ",
              std::numeric_limits<Field>::max());
    } else if constexpr (std::is_floating_point_v<Field>) {
      require(value.is_number(), "'", key, "' takes numbers");
    } else {
      require(value.is_string(), "'", key, "' takes strings");
    }
    value.get_to(field);
  }
  template <typename Field>
  static void read(const std::string& key, const Json& value, std::optional<Field>& field) {
    read(key, value, field.emplace());
  }
  template <typename Field>
  static void read(const std::string& key, const Json& value, std::vector<Field>& field) {
    require(value.is_array(), "'", key, "' is an array");
    for (const Json& element : value) read(key, element, field.emplace_back());
  }
  static void read(const std::string& key, const Json& value, std::tuple<double, double>& field) {
    require(value.is_array() && value.size() == 2, "'", key, "' is an array of two numbers");
    read(key, value[0], std::get<0>(field));
    read(key, value[1], std::get<1>(field));
  }

  const Json& object_;
  std::vector<std::string> known_;
};

template <typename Options>
Options group_options(const Json& group) {
  Fields fields(group);
  require(group.contains("lr"), "each group needs an 'lr'");
  Options options(0);
  fields.take("lr", options.lr()).take("weight_decay", options.weight_decay());
#define LOCKSTEP_TAKE(name) \
  if constexpr (requires { options.name(); }) fields.take(#name, options.name())
  LOCKSTEP_TAKE(betas);
  LOCKSTEP_TAKE(eps);
  LOCKSTEP_TAKE(amsgrad);
  LOCKSTEP_TAKE(momentum);
  LOCKSTEP_TAKE(dampening);
  LOCKSTEP_TAKE(nesterov);
  LOCKSTEP_TAKE(alpha);
  LOCKSTEP_TAKE(centered);
  LOCKSTEP_TAKE(lr_decay);
  LOCKSTEP_TAKE(adapt);
#undef LOCKSTEP_TAKE
  fields.finish();
  return options;
}

using Members = std::map<int, std::vector<at::Tensor>>;
using MakeOptimizer = std::unique_ptr<torch::optim::Optimizer> (*)(const Json&, const Members&);

template <typename Optimizer, typename Options>
std::unique_ptr<torch::optim::Optimizer> make(const Json& groups, const Members& members) {
  std::vector<torch::optim::OptimizerParamGroup> all;
  for (const auto& [number, tensors] : members) {
    const auto options = group_options<Options>(groups[number]);
    try {
      // An optimizer checks the range of its defaults alone.
      const Optimizer checked(std::vector<at::Tensor>(), options);
    } catch (const c10::Error& error) {
      throw UsageError(c10::str("in group ", number, ": ", error.what_without_backtrace()));
    }
    all.emplace_back(tensors, std::make_unique<Options>(options));
  }
  return std::make_unique<Optimizer>(all, group_options<Options>(groups[0]));
}

}  // namespace

Attachment attachment_from(const char* text, const Members& groups) {
  namespace stock = torch::optim;
  const Json json = parsed(text);
  Fields fields(json);
  const auto make_optimizer = fields.choose<MakeOptimizer>(
      "optimizer", {{"SGD", make<stock::SGD, stock::SGDOptions>},
                    {"Adam", make<stock::Adam, stock::AdamOptions>},
                    {"AdamW", make<stock::AdamW, stock::AdamWOptions>},
                    {"RMSprop", make<stock::RMSprop, stock::RMSpropOptions>},
                    {"Adagrad", make<stock::Adagrad, stock::AdagradOptions>},
                    {"LAMB", make<optim::Lamb, optim::LambOptions>}});
  const Json* given = fields.find("groups");

  PluginOptions options;
  std::string level = to_string(options.opt_level);
  std::optional<double> scale;
  fields.take("opt_level", level)
      .take("loss_scale", scale)
      .take("keep_fp32", options.keep_fp32)
      .take("max_grad_norm", options.max_grad_norm)
      .take("max_grad_value", options.max_grad_value)
      .take("accumulation_steps", options.accumulation_steps)
      .take("max_consecutive_skips", options.max_consecutive_skips)
      .take("summed_loss", options.summed_loss)
      .take("shares", options.shares)
      .take("shard_optimizer", options.shard_optimizer)
      .take("shard_gradients", options.shard_gradients)
      .take("compact_masters", options.compact_masters)
      .take("compact_moments", options.compact_moments);
  options.half_dtype = fields.choose<c10::ScalarType>(
      "half_dtype", {{"bf16", c10::kBFloat16}, {"fp16", c10::kHalf}});
  options.opt_level = parse_opt_level(level);
  if (scale) options.loss_scale = LossScale::fixed(*scale);
  fields.finish();

  if (!make_optimizer || given == nullptr || !given->is_array())
    throw UsageError(
        R"(the options need at least {"optimizer": "AdamW", "groups": [{"lr": 1e-3}]})");
  require(!groups.empty(), "no parameter has been added");
  require(groups.size() == given->size() && groups.rbegin()->first + 1 == std::ssize(groups),
          "'groups' has ", given->size(), " entries, but tensors were added to ", groups.size(),
          ", the last of which is group ", groups.rbegin()->first, "; they count from 0");
  return {options, (*make_optimizer)(*given, groups)};
}

samplers::SamplerOptions sampler_options_from(const char* text) {
  using samplers::Remainder;
  const Json json = parsed(text);
  Fields fields(json);
  samplers::SamplerOptions options;
  fields.take("dataset_size", options.dataset_size)
      .take("global_batch_size", options.global_batch_size)
      .take("seed", options.seed)
      .take("shuffle", options.shuffle)
      .take("lengths", options.lengths);
  options.remainder = fields
                          .choose<Remainder>("remainder", {{"exact", Remainder::exact},
                                                           {"pad", Remainder::pad},
                                                           {"drop", Remainder::drop}})
                          .value_or(options.remainder);
  fields.finish();
  return options;
}

SaveOptions save_options_from(const char* text) {
  const Json json = parsed(text);
  SaveOptions options;
  Fields(json)
      .take("keep_last", options.keep_last)
      .take("metric", options.metric)
      .take("background", options.background)
      .take("link_frozen", options.link_frozen)
      .finish();
  return options;
}

}  // namespace lockstep::c_api
