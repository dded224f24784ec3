#include "saving/relay.h"

#include <lockstep/core/detail/host_code.h>
#include <lockstep/core/detail/message.h>

namespace lockstep::detail {

// A file travels as messages of about a mebibyte, and ends with an empty one.
void relay_files(const World& world, const std::vector<int>& ranks, const RankFiles& files,
                 const std::filesystem::path& draft, const CallSite& site) {
  constexpr std::size_t kMessageBytes = std::size_t{1} << 20;
  HostCode failures;
  std::vector<std::string> own_names;
  for (const auto& [name, fill] : files) own_names.push_back(name);
  for (const int rank : ranks) {
    const auto pass = [&](const std::string& bytes) { return world.broadcast(bytes, rank, site); };
    const auto names = from_message<std::vector<std::string>>(pass(to_message(own_names)));
    if (rank == world.rank()) {
      for (const auto& file : files) {
        std::string waiting;
        failures.run([&] {
          file.second([&](std::string_view bytes) {
            if (waiting.append(bytes).size() >= kMessageBytes) pass(std::exchange(waiting, ""));
          });
        });
        if (!waiting.empty()) pass(waiting);
        pass("");
      }
      continue;
    }
    std::size_t ended = 0;
    const Fill receive = [&](const Write& write) {
      for (std::string bytes; !(bytes = pass("")).empty();) write(bytes);
      ++ended;
    };
    RankFiles theirs;
    for (const std::string& name : names) theirs[name] = receive;
    if (world.is_main()) failures.run([&] { write_files(draft, rank, theirs); });
    while (ended < names.size()) receive([](std::string_view) {});
  }
  failures.rethrow();
}

}  // namespace lockstep::detail
