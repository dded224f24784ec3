#pragma once

#include <pthread.h>

#include <csignal>
#include <ctime>

namespace lockstep::detail {

/// Gloo and the TCPStore use writev(), so a peer that has died would end this process with SIGPIPE
/// before it could say why. In this scope, and in threads that start in it, the write fails
/// instead. The host's own handling of the signal is left alone.
class NoSigpipe {
 public:
  NoSigpipe() {
    sigemptyset(&pipe_);
    sigaddset(&pipe_, SIGPIPE);
    pthread_sigmask(SIG_BLOCK, &pipe_, &before_);
  }

  ~NoSigpipe() {
    if (sigismember(&before_, SIGPIPE) == 1) return;
    const timespec now{};
    sigtimedwait(&pipe_, nullptr, &now);
    pthread_sigmask(SIG_UNBLOCK, &pipe_, nullptr);
  }

  NoSigpipe(const NoSigpipe&) = delete;
  NoSigpipe& operator=(const NoSigpipe&) = delete;

 private:
  sigset_t pipe_{};
  sigset_t before_{};
};

}  // namespace lockstep::detail
