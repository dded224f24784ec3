// Resynthesises a tone with the vocoder whose weights it is given.
#include <ATen/Functions.h>
#include <ATen/TensorOperators.h>
#include <lockstep/vocoder.h>

#include <iostream>

int main(int argc, char** argv) {
  if (argc != 2) return 2;
  const lockstep::vocoder::Synthesizer voice(argv[1]);
  const at::Tensor tone = (at::arange(voice.sample_rate()) * 0.06).sin();
  std::cout << "spoke " << voice.synthesize(voice.mel(tone)).numel() << " samples\n";
  return 0;
}
