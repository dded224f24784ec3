#include "capture/recorder.h"

namespace lockstep::detail {

std::unique_ptr<Recorder> make_recorder(c10::Device /*device*/) {
  return std::make_unique<Recorder>();
}

}  // namespace lockstep::detail
