#pragma once

// Note [Random streams]
//
// One process draws other noise for each sample, and one order for its data. Ranks with one seed
// get both if LibTorch's default generators are switched to a stream of the rank's own for the
// length of a forward. That is a precision scope, or outside one, a call of a dropout operator.
//
// The stream is a pure function of the rank and of the generator's state, so a host that sets an
// earlier state or seed gets the same noise again, and a checkpoint needs nothing more. The next
// forward must get another stream, and yet the host's own draws must not depend on how many
// forwards a rank has run. So on the CPU the forwards are counted in the 31 bits of the Mersenne
// Twister's state that it never reads. A GPU's generator has a counter, of which each rank takes
// its own range. Each step brings all ranks to the furthest count, so one rank's state serves for
// all after a rescue.
//
// Ranks that are known to have different seeds are left alone.

#include <lockstep/ddp/world.h>

#include <optional>

namespace lockstep::detail {

/// Collective. Until the scope ends, this process is that rank, and own_stream() acts.
Scope keep_streams_apart(const World& world);

/// The default generators are this rank's own until the scope ends. Scopes nest.
Scope own_stream();

/// Random numbers that depend on a key alone, for the CPU and for that device.
class KeyedStream {
 public:
  KeyedStream(std::uint64_t key, c10::Device device);
  /// The default generators go on from where the last scope left this, until the scope ends. They
  /// are then as they were. Inside a forward's stream it does nothing.
  Scope enter() const;

 private:
  struct State;
  std::shared_ptr<State> state_;
};

/// Until the scope ends, a dropout outside any forward's stream runs inside what `enter` gives.
Scope route_dropout(std::function<Scope()> enter);

/// The default generators' seed, and a hash of how far they have got.
std::pair<std::uint64_t, std::uint64_t> generators_progress(c10::Device device);

/// The CPU's seed, if no other rank had it when they were last compared.
std::optional<std::uint64_t> own_seed();
void set_own_seed(std::optional<std::uint64_t> seed);
/// Collective. Sets that, and returns whether all ranks have the same seed.
bool compare_seeds(const World& world);

/// The CPU's count of forwards and the GPU's counter; or nothing, if forwards are left alone.
std::optional<std::vector<std::int64_t>> stream_position();
void set_stream_position(const std::vector<std::int64_t>& position);

}  // namespace lockstep::detail
