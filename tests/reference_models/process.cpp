#include "process.h"

#include <lockstep/plugin/saved.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <nlohmann/json.hpp>
#include <thread>

#include "output/console.h"

namespace lockstep::vocoder {

std::ostream& operator<<(std::ostream& stream, const Outcome& outcome) {
  return stream << "status " << outcome.status << '\n' << outcome.out << outcome.errors;
}

Process::Process(const fs::path& folder, const std::string& command) {
  static int started = 0;
  out_ = folder / c10::str(".out", ++started);
  errors_ = folder / c10::str(".errors", started);
  std::string script = c10::str("cd ", folder, " && export OMP_NUM_THREADS=1 && exec ", command,
                                " </dev/null >", out_, " 2>", errors_);
  std::string shell = "/bin/sh";
  std::string option = "-c";
  const std::array<char*, 4> words{shell.data(), option.data(), script.data(), nullptr};
  if (::posix_spawn(&id_, words[0], nullptr, nullptr, words.data(), environ) != 0) {
    throw std::runtime_error("cannot start " + command);
  }
}

Process::~Process() {
  if (status_) return;
  signal(SIGKILL);
  ::waitpid(id_, nullptr, 0);
}

bool Process::wait_until(const std::function<bool()>& condition) {
  constexpr double kDeadlineSeconds = 400;
  for (const Stopwatch watch; !status_ && !condition();) {
    if (int status = 0; ::waitpid(id_, &status, WNOHANG) == id_) {
      status_ = WIFEXITED(status) ? WEXITSTATUS(status) : -WTERMSIG(status);
    } else if (watch.seconds() > kDeadlineSeconds) {
      throw std::runtime_error("past the deadline:\n" + contents(out_) + contents(errors_));
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
  }
  return !status_;
}

Outcome Process::wait() {
  wait_until([] { return false; });
  return {*status_, contents(out_), contents(errors_)};
}

void Process::signal(int number) const {
  if (!status_) ::kill(id_, number);
}

std::vector<pid_t> Process::ranks() const {
  std::vector<pid_t> found;
  for (const auto& entry : fs::directory_iterator("/proc")) {
    const std::string stat = contents(entry.path() / "stat");
    if (stat.find("(lockstep-voc") == std::string::npos) continue;
    std::istringstream fields(stat.substr(stat.rfind(')') + 1));
    char state = 0;
    pid_t parent = 0;
    if (fields >> state >> parent && parent == id_ && state != 'Z')
      found.push_back(std::stoi(stat));
  }
  return found;
}

void Program::SetUp() {
  InFolder::SetUp();
  for (int n = 0; n < 9; ++n) {
    // Of unequal lengths, so that a mean over clips differs from one over samples.
    const auto sound = chord(0.08 + 0.02 * n, 22050, 110 + 17 * n);
    const auto hiss = (at::arange(sound.numel(), at::kDouble).square() * (n + 0.1)).sin() * 0.01;
    put_sound(c10::str("clips/", n, ".wav"), (sound + hiss).to(at::kFloat));
  }
}

std::string Program::command(const std::string& arguments, const std::string& launch) {
  return (launch.empty() ? "" : "'" LOCKSTEP_RUN "' " + launch + " -- ") +
         "'" LOCKSTEP_VOCODER "' " + arguments;
}

Outcome Program::run(const std::string& arguments, int ranks) const {
  return Process(folder, command(arguments, ranks > 1 ? c10::str("-n ", ranks) : "")).wait();
}

Outcome Program::succeed(const std::string& arguments, int ranks) const {
  Outcome outcome = run(arguments, ranks);
  if (outcome.status != 0) throw std::runtime_error(c10::str(arguments, ": ", outcome));
  return outcome;
}

void Program::expect_refused(const std::string& arguments, const std::string& cause,
                             int ranks) const {
  const Outcome outcome = run(arguments, ranks);
  EXPECT_EQ(outcome.status, 2) << arguments << '\n' << outcome;
  EXPECT_THAT(outcome.errors, HasSubstr(cause)) << arguments;
}

std::vector<double> Program::column(const fs::path& log, const std::string& name) const {
  std::vector<double> values;
  std::ifstream file(folder / log);
  for (std::string line; std::getline(file, line);) {
    const auto json = nlohmann::json::parse(line);
    if (!json.contains(name)) continue;
    values.push_back(json[name].is_boolean() ? json[name].get<bool>() : json[name].get<double>());
  }
  return values;
}

std::string Program::last_weights(const fs::path& run) const {
  return contents(list_saved(folder / run / "checkpoints").at(0) / "model.safetensors");
}

}  // namespace lockstep::vocoder
