// Trains the transformer example's model in one process, and prints its held-out loss.
//   lockstep-bench-transformer SEED STEPS full|compact

// The example is one file on purpose, so its model is borrowed from there.
#define main example_main
#include "../examples/transformer.cpp"  // NOLINT(bugprone-suspicious-include)
#undef main

int main(int argc, char** argv) try {
  if (argc != 4) {
    std::cerr << "usage: lockstep-bench-transformer SEED STEPS full|compact\n";
    return 2;
  }
  const bool compact = argv[3] == std::string("compact");
  torch::manual_seed(std::stoull(argv[1]));
  LanguageModel model;
  torch::optim::AdamW optimizer(model.parameters(), 1e-2);
  auto amp = lockstep::amp::initialize(model, optimizer,
                                       {.opt_level = lockstep::OptLevel::O2,
                                        .max_grad_norm = 1.0,
                                        .compact_masters = compact,
                                        .compact_moments = compact});
  // One sentence in eight is held out: each start and each stride occur in training, but not
  // together.
  std::array<std::vector<torch::Tensor>, 2> sentences;
  for (int64_t start = 0; start < kVocabulary; ++start) {
    for (int64_t stride = 1; stride <= 4; ++stride) {
      sentences.at(start % 8 == 2 * stride - 1 ? 1 : 0).push_back(sentence(start, stride));
    }
  }
  const torch::Tensor training = torch::stack(sentences[0]);
  for (int64_t step = std::stoll(argv[2]); step > 0; --step) {
    const torch::Tensor batch = training.index({torch::randint(training.size(0), {32})});
    amp.backward(amp.forward([&] { return model.loss(batch); }));
    amp.step();
  }
  amp.detach();
  model.eval();
  std::cout << model.loss(torch::stack(sentences[1])).item<double>() << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
