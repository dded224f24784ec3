// Trains the transformer example's model in one process, and prints its loss on all sentences.
//   lockstep-bench-transformer SEED STEPS full|compact

#include <torch/optim/schedulers/step_lr.h>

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
  // There are only 64 sentences, so the loss over all of them is what any held-out set estimates.
  std::vector<torch::Tensor> sentences;
  for (int64_t n = 0; n < 4 * kVocabulary; ++n) sentences.push_back(sentence(n / 4, 1 + n % 4));
  const torch::Tensor all = torch::stack(sentences);
  const int64_t steps = std::stoll(argv[2]);
  torch::optim::StepLR schedule(optimizer, std::max<int64_t>(steps / 4, 1), 0.5);
  for (int64_t step = 0; step < steps; ++step) {
    const torch::Tensor batch = all.index({torch::randint(all.size(0), {32})});
    amp.backward(amp.forward([&] { return model.loss(batch); }));
    amp.step();
    schedule.step();
  }
  amp.detach();
  model.eval();
  std::cout << model.loss(all).item<double>() << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
