#pragma once

#include <lockstep/core/detail/hash.h>

#include <cstdlib>
#include <initializer_list>
#include <string>

namespace lockstep::test {

/// Draws that depend only on their keys, so that the oracle can replay any rank's.
class Dice {
 public:
  Dice(std::initializer_list<int> keys) {
    for (const int key : keys) hash_.add(key);
  }
  int below(int bound) { return static_cast<int>(hash_.add(1).value() % bound); }
  bool one_in(int odds) { return below(odds) == 0; }

 private:
  detail::Hash hash_;
};

/// From the environment.
inline int setting(const char* name, int fallback) {
  const char* text = std::getenv(name);
  return text != nullptr ? std::stoi(text) : fallback;
}

}  // namespace lockstep::test
