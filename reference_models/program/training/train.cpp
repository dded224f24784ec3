#include "training/train.h"

#include <ATen/Context.h>
#include <lockstep/ddp/detail/world_access.h>

#include <cmath>
#include <iterator>
#include <nlohmann/json.hpp>
#include <sstream>

#include "config_file.h"
#include "saved_model.h"
#include "training/batch_loss.h"
#include "training/evaluation.h"
#include "training/run_log.h"
#include "training/run_report.h"
#include "training/saves.h"
#include "training/starting_weights.h"
#include "training/step_lines.h"

namespace lockstep::vocoder {
namespace {

double lr_factor(const Settings& settings, int64_t updates) {
  const int64_t decays = settings.lr_decay_every > 0 ? updates / settings.lr_decay_every : 0;
  const double ramp =
      static_cast<double>(updates + 1) / static_cast<double>(std::max<int64_t>(settings.warmup, 1));
  return std::min(ramp, 1.0) * std::pow(settings.lr_decay, static_cast<double>(decays));
}

/// One process's part in a run. Only rank 0 has the folder and the log, and writes files.
class Trainer {
 public:
  Trainer(const World& world, const Settings& settings, const Corpus& corpus, RunPaths paths,
          const RunFolder* folder, Console& console,
          std::shared_ptr<reference_models::Vocoder> start)
      : world_(world),
        settings_(settings),
        corpus_(corpus),
        paths_(std::move(paths)),
        console_(console),
        batches_(corpus, settings, world.rank(), world.size()),
        replica_(world, settings, /*quiet=*/false, std::move(start)),
        plugin_(replica_.plugin()),
        saves_(plugin_, folder, paths_, console),
        schedule_(plugin_, [&settings](int64_t updates) { return lr_factor(settings, updates); }),
        lines_(plugin_, [this](const std::string& json) { log_step(json); }) {
    if (settings.average_decay > 0)
      average_.emplace(plugin_, settings.average_decay, kAverageState);
    // First, since it explains a change of data better than the sampler can.
    add_run_state();
    plugin_.add_sampler(batches_.sampler());
    say(replica_.description());
  }

  void resume() {
    try {
      checkpoint_ = plugin_.resume(paths_.checkpoints());
    } catch (const CheckpointError& error) {
      throw UsageError(error.what());
    }
    say(checkpoint_ ? "resuming from " + checkpoint_->string()
                    : "there is no checkpoint to resume from, so training starts at step 1");
  }

  void run() {
    // A rescue checkpoint may be ahead of its step's line and outputs, so those are made again.
    const bool rescued = !rescued_line_.empty();
    world_.on_main([&] {
      log_.emplace(paths_,
                   checkpoint_ ? std::optional(plugin_.steps() - (rescued ? 1 : 0)) : std::nullopt,
                   console_);
      if (rescued) log_->add_step(rescued_line_);
    });
    plugin_.rescue_to(paths_.checkpoints());
    if (!checkpoint_) replica_.initialize(batches_);
    if (!checkpoint_ || rescued) write_outputs();
    if (!is_done()) {
      times_ = {};
      watch_.lap();
      batches_.feed([this](const Examples& share) {
        step(share);
        return !is_done();
      });
    }
    finish();
  }

 private:
  bool is_done() const {
    return stopping_ || saves_.is_folder_gone() || plugin_.steps() >= settings_.steps;
  }

  void say(const std::string& line) {
    if (world_.is_main()) console_.say(line);
  }

  void add_run_state() {
    const OptionValues notes = model_notes(settings_.shape, corpus_.mel_statistics());
    plugin_.set_metadata(notes);
    const auto save = [this, notes] {
      StateDict state{.tensors = {{"best_loss", at::scalar_tensor(best_loss_, at::kDouble)}},
                      .values = notes};
      state.values["corpus"] = std::to_string(corpus_.fingerprint());
      // Only a rescue needs it, and one may interrupt a save.
      if (!std::exchange(saving_, false) || detail::has_failed(world_))
        state.values["line"] = lines_.last();
      return state;
    };
    const auto check = [this](const StateDict& state) {
      if (state.values.at("corpus") != std::to_string(corpus_.fingerprint())) {
        throw CheckpointError(
            "the run was trained on other clips than --data has now; restore "
            "them, or give another --out with --init-from");
      }
    };
    const auto load = [this](const StateDict& state) {
      best_loss_ = state.tensors.at("best_loss").item<double>();
      if (state.values.contains("line")) rescued_line_ = state.values.at("line");
    };
    plugin_.add_state(kRunState, {save, check, load, Rescue::settled});
  }

  void step(const Examples& share) {
    times_.data += watch_.lap();
    const Seconds waited = world_.waited();
    const at::Tensor loss = replica_.backward(share, times_);
    watch_.lap();
    const at::Tensor whole = batch_loss_.add(loss, std::ssize(share));
    if (whole.defined()) {
      ++timed_steps_;
      lines_.record_loss(whole);
    }
    saves_.guarded([&] { plugin_.step(); });
    waited_ += world_.waited() - waited;
    times_.update += watch_.lap();
    if (!whole.defined()) return;
    // Read once: a later collective may change the answer, and a stop must find its checkpoint.
    stopping_ = plugin_.stop_requested();
    write_outputs();
    times_.output += watch_.lap();
  }

  void log_step(const std::string& json) {
    log_->add_step(json);
    console_.show(json, settings_.steps, settings_.batch_size);
  }

  /// Validates, samples and saves as they fall due. The save comes last, so that a run resumed from
  /// it has nothing of this step left to do.
  void write_outputs() {
    const int64_t step = plugin_.steps();
    const auto is_due = [&](int64_t period) {
      return step == settings_.steps || (step > 0 && period > 0 && step % period == 0);
    };
    const bool validating = is_due(settings_.validate_every) && corpus_.held_out_size() > 0;
    // The untrained model's sample is what the later ones are judged against.
    const bool sampling =
        is_due(settings_.sample_every) || (step == 0 && settings_.sample_every > 0);
    const bool saving = stopping_ || is_due(settings_.save_every);
    if (!validating && !sampling && !saving && !saves_.is_owed()) return;
    plugin_.synchronize();
    saves_.follow_folder();

    Record values;
    if (validating) validate(values);
    if (sampling) world_.on_main([&] { sample(values); });
    if (world_.is_main() && !values.empty()) log_validation(values);

    std::optional<double> loss;
    if (values.contains("loss")) loss = values["loss"];
    // Equal, if a rescue came between this and the save.
    const bool is_best = loss && *loss <= best_loss_;
    if (is_best) best_loss_ = *loss;
    if (is_best || saving || saves_.is_owed()) {
      world_.on_main([&] { log_->sync(); });
      saving_ = true;
      // Later losses must beat the best one, so that must not be lost.
      checkpoint_ = saves_.save({.keep_last = static_cast<int>(settings_.keep),
                                 .metric = loss,
                                 .background = !is_done() && !is_best});
    }
    if (sampling && !is_done()) write_report();
  }

  void validate(Record& values) {
    values["loss"] = validation_loss(replica_, corpus_, settings_);
    if (average_ && plugin_.updates() > 0) {
      const auto averaged = average_->swap_in();
      values["average_loss"] = validation_loss(replica_, corpus_, settings_);
    }
  }

  /// A sample that fails is no reason to end the run.
  void sample(Record& values) {
    try {
      values["mel_distance"] = write_sample(replica_, corpus_, settings_, paths_);
      sample_ = paths_.sample(plugin_.steps());
    } catch (const std::runtime_error& error) {
      console_.warn(c10::str("no sample at step ", plugin_.steps(), ": ", error.what()));
    }
  }

  void log_validation(const Record& values) {
    log_->add_validation(plugin_.steps(), values);
    std::string line = c10::str("step ", plugin_.steps());
    const auto mention = [&](const char* name, const char* label, int decimals, const char* unit) {
      if (values.contains(name))
        line += c10::str("  ", label, " ", fixed(values.at(name), decimals), unit);
    };
    mention("loss", "held-out loss", 3, "");
    mention("average_loss", "with averaged weights", 3, "");
    mention("mel_distance", "mel distance", 1, " dB");
    console_.say(line);
  }

  /// A report that fails is none either.
  void write_report() {
    std::vector<double> waits;
    for (const at::Tensor& one :
         world_.all_gather(at::scalar_tensor(waited_.count(), at::kDouble))) {
      waits.push_back(one.item<double>());
    }
    world_.on_main([&] {
      try {
        write_run_report(paths_, settings_,
                         {replica_.description(), corpus_.summary(), corpus_.showcase_name(),
                          times_, timed_steps_, waits});
        has_report_ = true;
      } catch (const std::runtime_error& error) {
        has_report_ = false;
        console_.warn(c10::str("no report at step ", plugin_.steps(), ": ", error.what()));
      }
    });
  }

  void finish() {
    plugin_.wait_for_save();
    if (saves_.is_folder_gone()) {
      world_.on_main([&] { write_file(paths_.settings(), to_config(settings_)); });
      throw Error(c10::str("the run's folder was deleted, or moved to another disk. Step ",
                           plugin_.steps(), " is saved in a new ", paths_.root.string(),
                           ", from which --resume goes on"));
    }
    write_report();
    const auto late_skips =
        at::scalar_tensor(static_cast<int64_t>(corpus_.late_skips()), at::kLong);
    world_.all_reduce(late_skips, ReduceOp::max);
    if (const auto count = late_skips.item<int64_t>(); count > 0) {
      say("at least " + count_of(count, "more clip") +
          " proved unusable on reading, as named above");
    }
    const int64_t step = plugin_.steps();
    say(step < settings_.steps ? c10::str("stopped at step ", step, "; add --resume to go on")
        : step > settings_.steps
            ? c10::str("the run is already at step ", step, "; raise --steps to go on")
            : c10::str("finished at step ", step));
    if (replica_.replays() > 0) say(c10::str(replica_.replays(), " passes on rank 0 were replays"));
    if (checkpoint_)
      say("checkpoint: " + (paths_.checkpoints() / checkpoint_->filename()).string());
    if (sample_) say("sample:     " + (paths_.samples() / sample_->filename()).string());
    if (has_report_) say("report:     " + paths_.report().string());
  }

  World world_;
  const Settings& settings_;
  const Corpus& corpus_;
  RunPaths paths_;
  Console& console_;
  Batches batches_;
  Replica replica_;
  Plugin& plugin_;
  Saves saves_;
  hooks::LrSchedule schedule_;
  StepLines lines_;
  BatchLoss batch_loss_{plugin_, settings_.batch_size};
  std::optional<hooks::WeightAverage> average_;
  std::optional<RunLog> log_;

  double best_loss_ = std::numeric_limits<double>::infinity();
  bool stopping_ = false;
  bool has_report_ = false;
  bool saving_ = false;
  std::string rescued_line_;
  Seconds waited_{};
  std::optional<fs::path> checkpoint_, sample_;
  Stopwatch watch_;
  StepTimes times_;
  int64_t timed_steps_ = 0;
};

Settings run_settings(const std::string& stored, const std::string& inherited, OptionValues given,
                      const RunPaths& paths, const World& world) {
  if (!stored.empty()) return resume_settings(parse_config(stored, paths.settings()), given);
  given = with_tuned_defaults(std::move(given), world.device().type());
  if (inherited.empty()) return resolve_settings(given);
  given.merge(parse_config(inherited, "--init-from"));
  try {
    return resolve_settings(given);
  } catch (const UsageError& error) {
    throw UsageError(c10::str(
        error.what(), " (the model's settings that you do not give come from --init-from)"));
  }
}

void pool_marks(const World& world, std::set<std::string>& marks) {
  std::string own;
  for (const std::string& mark : marks) own += mark + ' ';
  for (const std::string& text : world.all_gather(own)) {
    std::istringstream words(text);
    marks.insert(std::istream_iterator<std::string>(words), {});
  }
}

}  // namespace

void train(const World& world, const RunPaths& paths, StartMode mode, const OptionValues& given,
           Console& console, LaunchMarks marks) {
  // Rank 0 may be on a node that has just joined.
  pool_marks(world, marks.own);
  pool_marks(world, marks.earlier);
  std::optional<RunFolder> folder;
  std::string stored, inherited, refusal;
  // Only rank 0 reads it. The plugin sends its weights to the others.
  std::shared_ptr<reference_models::Vocoder> start;
  world.on_main([&] {
    try {
      stored = folder.emplace(paths, mode, marks).stored_config();
      if (folder->is_restart() && mode == StartMode::overwrite) {
        console.say("this is a restart of the run in --out, so --overwrite does not apply again");
      }
      if (const auto saved = load_start(stored, given, paths, console)) {
        inherited = nlohmann::json(inherited_options(saved->model->config(), given)).dump();
        start = starting_model(*saved, run_settings(stored, inherited, given, paths, world).shape,
                               console);
      }
    } catch (const UsageError& error) {
      refusal = error.what();
    }
  });
  // All ranks refuse in the same words, which a launcher shows once.
  if (refusal = world.broadcast(refusal); !refusal.empty()) throw UsageError(refusal);
  stored = world.broadcast(stored);
  const Settings settings = run_settings(stored, world.broadcast(inherited), given, paths, world);
  const auto corpus = open_corpus(world, settings, console.warnings());
  if (world.is_main()) console.say(corpus->summary());

  // On a GPU, PyTorch's convolutions use TF32 by default. Ours are matrix products, which do not.
  at::globalContext().setAllowTF32CuBLAS(true);
  Trainer trainer(world, settings, *corpus, paths, folder ? &*folder : nullptr, console,
                  std::move(start));
  if (mode == StartMode::resume || !stored.empty()) trainer.resume();
  // Nothing in the folder changes until the settings, the data and the checkpoint have proved good.
  world.on_main([&] {
    folder->begin(to_config(settings), corpus->held_out_names(), corpus->skipped_names());
  });
  trainer.run();
}

}  // namespace lockstep::vocoder
