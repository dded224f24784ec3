#pragma once

#include <cstdint>
#include <deque>
#include <string_view>
#include <vector>

namespace lockstep::detail {

/// What a pickle describes, with none of its calls made. It may have cycles.
struct Pickled {
  enum class Kind : std::uint8_t {
    none,
    flag,
    whole,
    real,
    text,
    tuple,
    list,
    /// Keys and values in turn.
    dict,
    /// A class or a function, as "MODULE\nNAME".
    global,
    /// These have a global, and then the arguments or the state.
    call,
    object,
    /// Its one item says which.
    storage
  };

  Kind kind{};
  /// Or the bits of a real one.
  std::int64_t number = 0;
  std::string_view text{};
  std::vector<const Pickled*> items{};
};

/// Takes the opcodes that LibTorch writes. The result lives in `nodes`, and points into `bytes`.
const Pickled& parse_pickle(std::string_view bytes, std::deque<Pickled>& nodes);

}  // namespace lockstep::detail
