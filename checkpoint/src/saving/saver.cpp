#include <lockstep/checkpoint/detail/memory_room.h>
#include <lockstep/checkpoint/detail/saver.h>
#include <lockstep/core/detail/files.h>
#include <lockstep/core/detail/text.h>
#include <lockstep/ddp/detail/world_access.h>

#include <algorithm>

#include "saving/collect.h"
#include "saving/relay.h"
#include "saving/staging.h"

namespace lockstep::detail {
namespace {

namespace fs = std::filesystem;

constexpr const char* kWriting = "writing a checkpoint";

std::vector<int> ranks_with_files(const World& world, const Snapshot& snapshot,
                                  const CallSite& site) {
  const bool has_any =
      !world.is_main() &&
      (!snapshot.values.empty() || std::ranges::any_of(snapshot.items, [](const auto& item) {
        return item.split && item.count > 0;
      }));
  std::vector<int> ranks;
  for (int rank = 0;
       const std::string& answer : world.all_gather(std::string(has_any ? "yes" : ""), site)) {
    if (!answer.empty()) ranks.push_back(rank);
    ++rank;
  }
  return ranks;
}

}  // namespace

Saver::Saver(Run& run) : run_(run), staging_(std::make_unique<Staging>(run.world.device())) {}

Saver::~Saver() {
  ignoring_errors([this] {
    finish_own();
    if (failure_)
      log(run_.world, "a background save failed, and no later call reported it: " + *failure_);
  });
}

fs::path Saver::save(const Path& root, const SaveOptions& options, const CallSite& site) {
  const World& world = run_.world;
  require(!root.empty(), "the checkpoint folder's name is empty");
  require(options.keep_last >= 0, "keep_last is ", options.keep_last,
          "; it must be 0 (all) or more");
  const auto between_steps =
      run_.meet_between_steps(options.background ? "save(background)" : "save()", site);
  wait(site);
  for (const auto& [member, prefix] : run_.family()) {
    member->require_whole();
    const auto early = first_problem(world, "save()", member->step.why_unfinished("save()"), site);
    require(!early, early.value_or(""));
    member->replicas.compare("save()", member->steps(), site);
  }
  run_.take_mark(site);
  Job job{.snapshot = collect(run_, site),
          .retention = {options.keep_last, options.metric, run_.descent()}};
  job.snapshot.link_frozen = options.link_frozen;
  job.writers = ranks_with_files(world, job.snapshot, site);
  Path path = world.broadcast(checkpoint_path(root, run_.steps()).string(), 0, site);

  const Problem problem = open_draft(root, job, site);
  if (problem && options.background) {
    pending_ = true;
    if (world.is_main()) failure_ = problem;
    return path;
  }
  throw_if(problem);
  const bool is_shared = all_see_draft(root, job, site);
  if (!options.background || !is_shared || !stage(job, site)) {
    write_now(job, is_shared, site);
    return path;
  }
  pending_ = true;
  if (!world.is_main() && !std::ranges::binary_search(job.writers, world.rank())) return path;
  job.snapshot.memory.clear();
  writing_ = std::async(std::launch::async, [this, own = std::move(job)]() mutable {
    own.snapshot.memory = staging_->copies();
    write(own);
  });
  return path;
}

Claim& Saver::claim(const Path& root, bool for_rescues) {
  constexpr std::size_t kMostClaims = 8;
  const Path real = naming_file(
      "write", root, [&] { return (fs::weakly_canonical(fs::absolute(root)) / "").parent_path(); });
  if (is_checkpoint(real)) {
    throw CheckpointError(root.string() +
                          " is itself a checkpoint, so resume() would not look into it; save in "
                          "the folder that holds it");
  }
  const auto known = std::ranges::find(claims_, real, &Claim::root);
  known != claims_.end() ? claims_.splice(claims_.begin(), claims_, known)
                         : void(claims_.emplace_front(real, run_.mark()));
  if (claims_.size() > kMostClaims)
    claims_.erase(std::prev(claims_.end(), &claims_.back() == rescues_claim_ ? 2 : 1));
  if (for_rescues) rescues_claim_ = &claims_.front();
  claims_.front().renew(run_.descent());
  return claims_.front();
}

Problem Saver::open_draft(const Path& root, Job& job, const CallSite& site) {
  const auto open = [&] {
    Claim& held = claim(root);
    job.retention.settled = &held.settled;
    draft_ = std::make_unique<Draft>(held.root(), run_.steps());
    job.folder = draft_->folder();
    part_failed_ = false;
  };
  return run_.attempt(kWriting, run_.world.is_main(), open, site);
}

bool Saver::all_see_draft(const Path& root, Job& job, const CallSite& site) {
  const World& world = run_.world;
  if (job.writers.empty()) return true;
  const std::string name = world.broadcast(job.folder.filename().string(), 0, site);
  const bool writes = std::ranges::binary_search(job.writers, world.rank());
  if (writes) job.folder = fs::absolute(root) / name;
  const Scope section = world.long_section(kWriting);
  return world.mean(writes && !announce_files(job.folder, world.rank()) ? 1.0 : 0.0, 1, site) == 0;
}

/// Returns false, on all ranks, if any cannot have its copy.
bool Saver::stage(const Job& job, const CallSite& site) {
  const std::vector<at::Tensor>& memory = job.snapshot.memory;
  const auto copy = [&] {
    staging_->copy(memory);
    // Reading it waits for the copies from the device.
    run_.engine.scaler.value();
  };
  if (all_have_room(run_.world, staging_->growth_for(memory), site) &&
      !run_.attempt("copying a checkpoint", !memory.empty(), copy, site)) {
    return true;
  }
  staging_->release();
  return false;
}

void Saver::write(const Job& job) const {
  const World& world = run_.world;
  if (!world.is_main())
    return write_files(job.folder, world.rank(), files_of_rank(job.snapshot, world.rank()));
  draft_->publish(job.snapshot, job.retention, job.writers, [&] {
    if (!job.writers.empty() && (part_failed_ || has_failed(world)))
      throw FileFault("another rank has not finished its part");
  });
}

void Saver::write_now(const Job& job, bool is_shared, const CallSite& site) {
  const World& world = run_.world;
  const Scope ended([&] { draft_.reset(); });
  const auto relay = [&] {
    together(world, [&] {
      relay_files(world, job.writers,
                  world.is_main() ? RankFiles() : files_of_rank(job.snapshot, world.rank()),
                  job.folder, site);
    });
  };
  if (!is_shared) throw_if(run_.attempt(kWriting, true, relay, site));
  if (world.is_main() || (is_shared && std::ranges::binary_search(job.writers, world.rank()))) {
    const Scope section = world.long_section(kWriting);
    try {
      write(job);
    } catch (const std::exception&) {
      failure_ = message_of(std::current_exception());
    }
  }
  throw_if(hear_outcome(site));
}

void Saver::finish_own() {
  if (!writing_.valid()) return;
  const Scope spared = spare_rank(run_.world);
  try {
    writing_.get();
  } catch (const std::exception&) {
    failure_ = message_of(std::current_exception());
  }
}

void Saver::describe(Occasion /*occasion*/, Report& report) {
  if (writing_.valid() && writing_.wait_for(Seconds(0)) == std::future_status::ready) finish_own();
  report.summary.failed_save = failure_.has_value();
}

Problem Saver::hear_outcome(const CallSite& site) {
  const World& world = run_.world;
  // The others first, since rank 0 waits for them, and does not know why they have failed.
  const auto end_on = [&](bool main) {
    if (main == world.is_main()) {
      const Scope section = world.long_section(kWriting);
      finish_own();
    }
    return first_problem(world, "the end of a save",
                         main == world.is_main() ? failure_ : std::nullopt, site);
  };
  const Problem theirs = end_on(false);
  part_failed_ = theirs.has_value();
  const Problem mains = end_on(true);
  pending_ = false;
  failure_.reset();
  draft_.reset();
  return theirs ? theirs : mains;
}

void Saver::wait(const CallSite& site) {
  if (const Problem problem = pending_ ? hear_outcome(site) : std::nullopt)
    throw CheckpointError("a background save failed: " + *problem);
}

}  // namespace lockstep::detail
