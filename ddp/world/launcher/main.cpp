#include <getopt.h>
#include <lockstep/ddp/launch.h>

#include <charconv>
#include <cstring>
#include <iostream>
#include <optional>

namespace {

constexpr const char* kHelp =
    R"(Usage: lockstep-run -n N [OPTIONS] -- PROGRAM [ARGS...]

Runs PROGRAM as N ranks on this machine, which meet on the loopback interface.

  -n, --ranks N         The number of ranks: one for each GPU, or a few on a CPU
      --max-restarts K  Start all ranks again after a failure, up to K times (default 0)
      --min-ranks M     Go on without a rank, and its GPU, that fails twice in a row, as long as
                        M are left (--max-restarts then defaults to 2 for each rank)
      --grace SECONDS   After a failure, how long the other ranks have to end (default 5)
  -h, --help            Show this text
      --version         Show the version

Exit status: 0 for success, 1 for a failed run, 2 for bad usage or input.
)";

int whole_number(const char* option, const char* text) {
  int value = 0;
  const auto [end, error] = std::from_chars(text, text + std::strlen(text), value);
  if (error != std::errc() || *end != '\0') {
    throw lockstep::UsageError(std::string(option) + " needs a whole number, not '" + text + "'");
  }
  return value;
}

// None when the arguments only asked for information.
std::optional<lockstep::ddp::LaunchOptions> parse_command_line(int argc, char** argv) {
  constexpr option kOptions[] = {{"ranks", required_argument, nullptr, 'n'},
                                 {"max-restarts", required_argument, nullptr, 'r'},
                                 {"grace", required_argument, nullptr, 'g'},
                                 {"help", no_argument, nullptr, 'h'},
                                 {"version", no_argument, nullptr, 'v'},
                                 {"min-ranks", required_argument, nullptr, 'm'},
                                 {}};
  lockstep::ddp::LaunchOptions options;
  bool has_ranks = false, has_restarts = false;
  for (;;) {
    const std::string word = optind < argc ? argv[optind] : "";
    const int key = ::getopt_long(argc, argv, "+:n:h", kOptions, nullptr);
    if (key == -1) break;
    if (key == ':') throw lockstep::UsageError(word + " needs a value");
    if (key == '?') throw lockstep::UsageError("unknown option " + word + "; see --help");
    if (key == 'h' || key == 'v') {
      std::cout << (key == 'h' ? kHelp : "lockstep-run " LOCKSTEP_RUN_VERSION "\n");
      return std::nullopt;
    }
    if (key == 'n') options.ranks = whole_number("-n", optarg);
    if (key == 'r') options.max_restarts = whole_number("--max-restarts", optarg);
    if (key == 'm') options.min_ranks = whole_number("--min-ranks", optarg);
    if (key == 'g') options.grace = std::chrono::seconds(whole_number("--grace", optarg));
    has_ranks |= key == 'n';
    has_restarts |= key == 'r';
  }
  if (has_restarts && options.max_restarts == 0 && options.min_ranks > 0)
    throw lockstep::UsageError("--min-ranks needs restarts; raise --max-restarts, or leave it out");
  if (!has_ranks) throw lockstep::UsageError("give the ranks, as in: lockstep-run -n 2 -- PROGRAM");
  options.command.assign(argv + optind, argv + argc);
  return options;
}

}  // namespace

int main(int argc, char** argv) {
  try {
    const auto options = parse_command_line(argc, argv);
    return options ? lockstep::ddp::launch(*options) : 0;
  } catch (const std::exception& error) {
    std::cerr << "lockstep-run: " << error.what() << '\n';
    return dynamic_cast<const lockstep::UsageError*>(&error) ? 2 : 1;
  }
}
