#include "file_commands.h"

#include "common_options.h"
#include "data/audio_file.h"
#include "file_jobs.h"
#include "notes.h"
#include "output/sound_writer.h"
#include "saved_model.h"
#include "settings.h"
#include "synthesis.h"

namespace lockstep::vocoder {
namespace {

using reference_models::ModelConfig;

SavedModel take_model(Arguments& arguments, Console& console) {
  return load_model({*arguments.take("checkpoint"), take_flag(arguments, "best"),
                     take_flag(arguments, "average")},
                    console.warnings());
}

SynthesisOptions take_synthesis(Arguments& arguments) {
  SynthesisOptions options;
  if (const auto text = arguments.take("temperature"))
    options.temperature = parse_real("temperature", *text, 0, 10);
  if (const auto text = arguments.take("seed"))
    options.seed = parse_integer("seed", *text, 0, kMaxSeed);
  if (const auto text = arguments.take("denoise"))
    options.denoise = parse_real("denoise", *text, 0, 10);
  if (const auto text = arguments.take("chunk-frames"))
    options.chunk_frames = parse_integer("chunk-frames", *text, 1, 1 << 20);
  return options;
}

MelLayout take_layout(Arguments& arguments) {
  const auto text = arguments.take("mel-layout");
  if (!text) return MelLayout::by_shape;
  return parse_choice("mel-layout", *text, {"bands-first", "frames-first"}) == 0
             ? MelLayout::bands_first
             : MelLayout::frames_first;
}

std::vector<FileJob> take_jobs(Arguments& arguments, const JobKind& kind, Console& console) {
  const fs::path input = *arguments.take("input");
  const fs::path out = *arguments.take("out");
  return plan_jobs(input, out, kind, take_flag(arguments, "overwrite"), console);
}

/// Passes on what opening each input has found.
class Findings {
 public:
  Findings(const ModelConfig& shape, Console& console) : shape_(shape), console_(console) {}

  void tell(const MelSource& mel) {
    if (!mel.findings().warning.empty()) console_.warn(mel.findings().warning);
    if (mel.findings().resampled && !std::exchange(told_of_resampling_, true))
      console_.warn(c10::str("resampling to the model's ", shape_.audio.sample_rate, " Hz"));
  }

 private:
  const ModelConfig& shape_;
  Console& console_;
  bool told_of_resampling_ = false;
};

bool is_synthesis_input(std::string_view name) {
  return has_audio_extension(name) || is_npy(name) || is_pytorch_mel(name);
}

/// A name must not promise another format than the file has.
void check_extension(const fs::path& out, const std::vector<std::string>& allowed) {
  const std::string extension = lowercase(out.extension().native());
  // Not so in take.001, or in what mktemp makes.
  const bool names_format = extension.size() <= 5 && extension != ".tmp" &&
                            extension.find_first_not_of(".0123456789") != std::string::npos;
  if (!names_format || std::ranges::count(allowed, extension) > 0) return;
  throw UsageError(c10::str("--out ends in ", extension,
                            ", which is not written here; give a name ", "that ends in ",
                            c10::Join(" or ", allowed)));
}

}  // namespace

void synthesize_command(Arguments& arguments, Console& console) {
  const auto device = or_best(take_device(arguments));
  const SynthesisOptions options = take_synthesis(arguments);
  const MelLayout layout = take_layout(arguments);
  const SavedModel saved = take_model(arguments, console);
  const ModelConfig& shape = saved.model->config();
  const auto jobs = take_jobs(arguments, {is_synthesis_input, ".wav", is_our_sound}, console);
  check_extension(jobs[0].out, {".wav", ".flac"});
  require_other_file(jobs[0].out, {saved.source, saved.source / "model.safetensors"});
  saved.model->to(c10::Device(device));
  console.say(to_string(shape.architecture) + " from " + saved.source.string());

  Sampling sampling(*saved.model);
  Findings findings(shape, console);
  run_jobs(jobs, console, [&](const FileJob& job) {
    const auto mel = open_mel(job.input, shape, layout);
    findings.tell(*mel);
    if (const auto doubt =
            scale_doubt(mel->findings().statistics, saved.statistics, shape.architecture))
      console.warn("warning: " + job.input.string() + ": " + *doubt);
    prepare_folder(fs::absolute(job.out).parent_path());
    const Stopwatch watch;
    const int64_t clipped = synthesize_file(sampling, *mel, job.out, options);
    const double taken = watch.seconds();
    const int64_t samples = mel->extent().samples;
    const double length =
        static_cast<double>(samples) / static_cast<double>(shape.audio.sample_rate);
    console.say(c10::str("wrote ", job.out.string(), ": ", fixed(length, 2), " s of audio in ",
                         fixed(taken, 2), " s, real-time factor ", significant(taken / length)));
    if (clipped > samples / 20) {
      console.warn(
          c10::str("warning: ", 100 * clipped / samples, "% of ", job.out.string(),
                   " is clipped. The model is barely trained, the temperature is too high, "
                   "or the input is not what the model was trained on"));
    }
    if (samples <= shape.audio.fft_size / 2) return;
    const double distance = mel_distance(*open_mel(job.input, shape, layout), job.out, shape);
    console.say("mel distance " + fixed(distance, 2) + " dB");
  });
}

void mel_command(Arguments& arguments, Console& console) {
  // Nothing in a .npy file tells ours from an acoustic model's.
  const auto jobs = take_jobs(arguments, {has_audio_extension, ".npy", nullptr}, console);
  check_extension(jobs[0].out, {".npy"});
  const bool has_weights = arguments.options.contains("checkpoint");
  if (has_weights && arguments.options.size() > 1)
    throw UsageError(
        "--checkpoint has the model's settings; leave out it, or --config and the others");
  const ModelConfig shape = has_weights ? take_model(arguments, console).model->config()
                                        : resolve_settings(take_settings(arguments)).shape;
  std::string line =
      c10::str("mels for --model ", to_string(shape.architecture), " --mels ", shape.mels);
  const OptionValues notes = notes_of(shape);
  for (const OptionInfo& option : training_options(false)) {
    if (option.group == "Audio") line += " --" + option.name + ' ' + notes.at(option.name);
  }
  console.say(line);

  Findings findings(shape, console);
  run_jobs(jobs, console, [&](const FileJob& job) {
    const auto mel = open_recording(job.input, shape);
    findings.tell(*mel);
    prepare_folder(fs::absolute(job.out).parent_path());
    write_npy(job.out, *mel, shape.mels);
    console.say("wrote " + job.out.string() + ": " + count_of(mel->extent().frames, "frame"));
  });
}

void export_command(Arguments& arguments, Console& console) {
  const SavedModel saved = take_model(arguments, console);
  const ModelConfig& shape = saved.model->config();
  const fs::path out = *arguments.take("out");
  require_other_file(out, {saved.source, saved.source / "model.safetensors"});
  require_replaceable({{saved.source, out}}, is_export, take_flag(arguments, "overwrite"));
  prepare_folder(fs::absolute(out).parent_path());
  export_model(saved, out);
  console.say(c10::str("wrote ", out.string(), ": ", to_string(shape.architecture), " from ",
                       saved.source.string()));
  if (shape.prior != reference_models::Prior::standard || shape.pre_emphasis != 0 ||
      shape.upsampling == reference_models::Upsampling::fixed || shape.alternate_halves) {
    console.warn(
        "the authors' code cannot run these weights: it has no --prior, --pre-emphasis, "
        "--alternate-halves or fixed upsampler");
  }
}

}  // namespace lockstep::vocoder
