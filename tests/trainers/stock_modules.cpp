#include "trainers/stock_modules.h"

#include <torch/nn/modules.h>

#include "support/nets.h"
#include "support/ranks.h"

namespace lockstep::test {
namespace {

// NOLINTNEXTLINE(google-build-using-namespace): the table names all of it
using namespace torch::nn;
using Tensor = at::Tensor;

/// The features with so many dimensions after the batch, of which the first is 2 channels.
Tensor as(int dims, const Tensor& x) {
  const std::array<std::vector<std::int64_t>, 4> shapes{
      {{-1, kFeatures}, {-1, 2, 24}, {-1, 2, 4, 6}, {-1, 2, 2, 3, 4}}};
  return x.view(shapes.at(dims - 1));
}

/// [6, N, 8]
Tensor sequence(const Tensor& x) {
  return x.view({-1, 6, 8}).transpose(0, 1);
}

Tensor classes(const Tensor& x, std::int64_t count = kFeatures) {
  return (at::arange(x.size(0), at::device(x.device()).dtype(c10::kLong)) * 5 + 1) % count;
}

Tensor target(const Tensor& x) {
  return seeded(x.sizes(), 77);
}

Tensor tokens(const Tensor& x) {
  return classes(x.view({-1, 8}), 11).view({-1, 6});
}

struct Table {
  template <typename Holder, typename Call, typename... Arguments>
  void add(Call call, Arguments... arguments) {
    rows.push_back({Holder(arguments...)->name(), [=] {
                      const Holder holder(arguments...);
                      return StockModule::Instance{
                          holder.ptr(),
                          [call, m = holder.ptr()](const Tensor& x) { return call(*m, x); }};
                    }});
  }

  /// For a module that takes one tensor.
  template <typename Holder, typename... Arguments>
  void on(int dims, Arguments... arguments) {
    add<Holder>([dims](auto& m, const Tensor& x) { return m.forward(as(dims, x)); }, arguments...);
  }
  template <typename... Holders>
  void plain() {
    (on<Holders>(1), ...);
  }
  /// For the 1d, 2d and 3d forms of a module.
  template <typename... Holders, typename... Arguments>
  void spatial(Arguments... arguments) {
    int dims = 1;
    (on<Holders>(++dims, arguments...), ...);
  }

  std::vector<StockModule> rows;
};

void add_elementwise(Table& table) {
  table.plain<ELU, SELU, Hardshrink, Hardtanh, LeakyReLU, LogSigmoid, PReLU, ReLU, ReLU6, RReLU,
              CELU, GLU, GELU, SiLU, Mish, Sigmoid, Softplus, Softshrink, Softsign, Tanh,
              Tanhshrink, Identity, Dropout, AlphaDropout>();
  table.on<Threshold>(1, 0.1, 0.0);
  table.on<Softmax>(1, 1);
  table.on<Softmin>(1, 1);
  table.on<LogSoftmax>(1, 1);
  table.on<Softmax2d>(3);
  table.on<Dropout2d>(3);
  table.on<Dropout3d>(4);
  table.on<FeatureAlphaDropout>(3);
}

void add_spatial(Table& table) {
  table.spatial<Conv1d, Conv2d, Conv3d>(2, 3, 2);
  table.spatial<ConvTranspose1d, ConvTranspose2d, ConvTranspose3d>(2, 3, 2);
  table.spatial<BatchNorm1d, BatchNorm2d, BatchNorm3d>(2);
  table.spatial<InstanceNorm1d, InstanceNorm2d, InstanceNorm3d>(
      InstanceNormOptions(2).affine(true).track_running_stats(true));
  table.spatial<AvgPool1d, AvgPool2d, AvgPool3d>(2);
  table.spatial<MaxPool1d, MaxPool2d, MaxPool3d>(2);
  table.spatial<AdaptiveAvgPool1d, AdaptiveAvgPool2d, AdaptiveAvgPool3d>(2);
  table.spatial<AdaptiveMaxPool1d, AdaptiveMaxPool2d, AdaptiveMaxPool3d>(2);
  table.spatial<LPPool1d, LPPool2d>(2, 2);
  table.spatial<ReflectionPad1d, ReflectionPad2d, ReflectionPad3d>(1);
  table.spatial<ReplicationPad1d, ReplicationPad2d, ReplicationPad3d>(1);
  table.spatial<ZeroPad1d, ZeroPad2d, ZeroPad3d>(1);
  table.spatial<ConstantPad1d, ConstantPad2d, ConstantPad3d>(1, 0.5);
  table.on<LPPool3d>(4, 2, 2);
  table.on<FractionalMaxPool2d>(3, FractionalMaxPool2dOptions(2).output_size(2));
  table.on<FractionalMaxPool3d>(4, FractionalMaxPool3dOptions(1).output_size(1));
  table.on<Upsample>(3, UpsampleOptions()
                            .size(std::vector<std::int64_t>{5, 7})
                            .mode(torch::kBicubic)
                            .align_corners(true));
  table.on<PixelUnshuffle>(3, 2);
  table.on<Unfold>(3, 2);
  table.on<Fold>(2, FoldOptions({4, 7}, {1, 2}));
  table.on<Flatten>(3);
  table.on<Unflatten>(1, 1, std::vector<std::int64_t>{6, 8});
  table.on<LayerNorm>(2, std::vector<std::int64_t>{24});
  table.on<GroupNorm>(2, 1, 2);
  table.on<LocalResponseNorm>(3, 2);
  table.on<CrossMapLRN2d>(3, 3);
  table.add<PixelShuffle>(
      [](auto& m, const Tensor& x) {
        return m.forward(x.view({-1, 4, 3, 4}));
      },
      2);
  const auto unpool = [](int dims, auto pool) {
    return [=](auto& m, const Tensor& x) {
      const auto [values, places] = pool.ptr()->forward_with_indices(as(dims, x));
      return m.forward(values, places);
    };
  };
  table.add<MaxUnpool1d>(unpool(2, MaxPool1d(2)), 2);
  table.add<MaxUnpool2d>(unpool(3, MaxPool2d(2)), 2);
  table.add<MaxUnpool3d>(unpool(4, MaxPool3d(MaxPool3dOptions({2, 3, 2}))),
                         MaxUnpool3dOptions({2, 3, 2}));
}

void add_sequential(Table& table) {
  const auto first = [](auto& m, const Tensor& x) { return std::get<0>(m.forward(sequence(x))); };
  table.add<RNN>(first, RNNOptions(8, 5).num_layers(2));
  table.add<GRU>(first, GRUOptions(8, 5).bidirectional(true));
  table.add<LSTM>(first, LSTMOptions(8, 5).num_layers(2));
  table.add<LSTM>(first, LSTMOptions(8, 5).proj_size(3));
  table.on<RNNCell>(1, kFeatures, 5);
  table.on<GRUCell>(1, kFeatures, 5);
  table.add<LSTMCell>([](auto& m, const Tensor& x) { return std::get<0>(m.forward(x)); }, kFeatures,
                      5);

  const auto once = [](auto& m, const Tensor& x) { return m.forward(sequence(x)); };
  const auto twice = [](auto& m, const Tensor& x) {
    return m.forward(sequence(x), sequence(x).flip(2));
  };
  const auto encoder = TransformerEncoderLayerOptions(8, 2).dim_feedforward(16);
  const auto decoder = TransformerDecoderLayerOptions(8, 2).dim_feedforward(16);
  table.add<TransformerEncoderLayer>(once, encoder);
  table.add<TransformerEncoder>(once, TransformerEncoderOptions(encoder, 2));
  table.add<TransformerDecoderLayer>(twice, decoder);
  table.add<TransformerDecoder>(twice, TransformerDecoderOptions(decoder, 2));
  table.add<Transformer>(twice, TransformerOptions(8, 2, 1, 1).dim_feedforward(16));
  table.add<MultiheadAttention>(
      [](auto& m, const Tensor& x) {
        return std::get<0>(m.forward(sequence(x), sequence(x), sequence(x)));
      },
      MultiheadAttentionOptions(8, 2).add_bias_kv(true));

  const auto look_up = [](auto& m, const Tensor& x) { return m.forward(tokens(x)).flatten(1) + x; };
  table.add<Embedding>(look_up, EmbeddingOptions(11, 8).padding_idx(1));
  table.add<Embedding>(look_up, EmbeddingOptions(11, 8).sparse(true));
  table.add<EmbeddingBag>(look_up, 11, kFeatures);
  table.add<EmbeddingBag>(
      [](auto& m, const Tensor& x) { return m.forward(tokens(x), {}, target(tokens(x))) + x; },
      EmbeddingBagOptions(11, kFeatures).mode(torch::kSum));
}

void add_losses(Table& table) {
  const auto against = [](auto make_target) {
    return [=](auto& m, const Tensor& x) { return m.forward(x, make_target(x)); };
  };
  const auto values = against([](const Tensor& x) { return target(x); });
  const auto signs = against([](const Tensor& x) { return target(x).sign(); });
  const auto shares = against([](const Tensor& x) { return target(x).sigmoid(); });
  const auto labels = against([](const Tensor& x) { return classes(x); });
  table.add<L1Loss>(values);
  table.add<MSELoss>(values);
  table.add<SmoothL1Loss>(values);
  table.add<HuberLoss>(values);
  table.add<CosineSimilarity>(values);
  table.add<PairwiseDistance>(values);
  table.add<HingeEmbeddingLoss>(signs);
  table.add<SoftMarginLoss>(signs);
  table.add<KLDivLoss>(shares, KLDivLossOptions().reduction(torch::kBatchMean));
  table.add<BCEWithLogitsLoss>(shares);
  table.add<MultiLabelSoftMarginLoss>(shares);
  table.add<PoissonNLLLoss>(shares);
  table.add<MultiMarginLoss>(labels);
  table.add<NLLLoss>(labels);
  table.add<CrossEntropyLoss>(labels, CrossEntropyLossOptions().label_smoothing(0.1));
  table.add<MultiLabelMarginLoss>(against([](const Tensor& x) {
    return at::pad(tokens(x), {0, 42}, "constant", -1);
  }));
  // On a GPU autocast refuses it, here as in PyTorch.
  if (test_device().is_cpu()) {
    table.add<BCELoss>(
        [](auto& m, const Tensor& x) { return m.forward(x.sigmoid(), target(x).sigmoid()); });
  }
  const auto triplet = [](auto& m, const Tensor& x) { return m.forward(x, target(x), x.flip(0)); };
  table.add<TripletMarginLoss>(triplet);
  table.add<TripletMarginWithDistanceLoss>(triplet);
  table.add<CosineEmbeddingLoss>(
      [](auto& m, const Tensor& x) { return m.forward(x, target(x), classes(x, 2) * 2 - 1); });
  table.add<MarginRankingLoss>(
      [](auto& m, const Tensor& x) { return m.forward(x, x.flip(1), target(x).sign()); });
  table.add<CTCLoss>([](auto& m, const Tensor& x) {
    const auto lengths = [&](int length) { return at::full({x.size(0)}, length, c10::kLong); };
    return m.forward(sequence(x).log_softmax(2), tokens(x).narrow(1, 0, 2) % 7 + 1, lengths(6),
                     lengths(2));
  });
  table.add<AdaptiveLogSoftmaxWithLoss>(
      [](auto& m, const Tensor& x) { return m.forward(x, classes(x, 12)).output; },
      AdaptiveLogSoftmaxWithLossOptions(kFeatures, 12, {3, 8}));
}

void add_containers(Table& table) {
  table.on<Linear>(1, kFeatures, 5);
  table.on<Functional>(1, std::function<Tensor(Tensor)>([](const Tensor& x) { return x.sin(); }));
  table.add<Bilinear>([](auto& m, const Tensor& x) { return m.forward(x, x.narrow(1, 0, 3)); },
                      kFeatures, 3, 5);
  const auto nested = [] {
    const ModuleList list(Sequential(Linear(kFeatures, 5), Tanh()));
    ParameterList gains;
    gains->append(seeded({5}, 1).requires_grad_());
    ParameterDict shifts;
    shifts->insert("shift", seeded({5}, 2).requires_grad_());
    using Named = std::vector<std::pair<std::string, std::shared_ptr<Module>>>;
    const ModuleDict all(
        Named{{"list", list.ptr()}, {"gains", gains.ptr()}, {"shifts", shifts.ptr()}});
    const auto call = [=](const Tensor& x) {
      return list.ptr()->at<SequentialImpl>(0).forward(x) * gains->at(0) + shifts->get("shift");
    };
    return StockModule::Instance{all.ptr(), call};
  };
  table.rows.push_back({"the containers", nested});
}

}  // namespace

std::vector<StockModule> stock_modules() {
  // Some options hold a layer, which all ranks must build alike.
  torch::manual_seed(0);
  Table table;
  for (const auto add :
       {add_elementwise, add_spatial, add_sequential, add_losses, add_containers}) {
    add(table);
  }
  return std::move(table.rows);
}

}  // namespace lockstep::test
