#include <lockstep/checkpoint/detail/memory_room.h>
#include <lockstep/core/detail/message.h>
#include <sys/resource.h>

#include <filesystem>
#include <fstream>
#include <limits>

namespace lockstep::detail {
namespace {

constexpr double kNoLimit = std::numeric_limits<double>::infinity();

/// The number after `key`, or the first one.
double number_in(const std::filesystem::path& path, const std::string& key, double otherwise) {
  std::ifstream file(path);
  for (std::string word; !key.empty() && file >> word && word != key;) {
  }
  double number = 0;
  return file >> number ? number : otherwise;
}

double own_bytes(const std::string& key) {
  return 1024 * number_in("/proc/self/status", key, 0);
}

double limit_on(decltype(RLIMIT_AS) resource) {
  rlimit limit{};
  return ::getrlimit(resource, &limit) != 0 || limit.rlim_cur == RLIM_INFINITY
             ? kNoLimit
             : static_cast<double>(limit.rlim_cur);
}

/// Of the machine, and of each control group that this process is in.
double free_bytes() {
  double least = 1024 * number_in("/proc/meminfo", "MemAvailable:", kNoLimit);
  std::ifstream groups("/proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {
    const bool is_version_2 = line.starts_with("0::");
    if (!is_version_2 && line.find(":memory:") == std::string::npos) continue;
    for (std::filesystem::path group = line.substr(line.find(":/") + 1);;
         group = group.parent_path()) {
      const auto folder =
          (is_version_2 ? "/sys/fs/cgroup" : "/sys/fs/cgroup/memory") / group.relative_path();
      least = std::min(
          least, number_in(folder / (is_version_2 ? "memory.max" : "memory.limit_in_bytes"), "",
                           kNoLimit) -
                     number_in(folder / "memory.stat", is_version_2 ? "anon" : "total_rss", 0));
      if (!group.has_relative_path()) break;
    }
  }
  return least;
}

}  // namespace

bool all_have_room(const World& world, std::int64_t bytes, const CallSite& site) {
  const auto more = static_cast<double>(bytes);
  if (world.mean(more, 1, site) == 0) return true;
  std::string machine;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> machine;
  const double need = more + own_bytes("VmHWM:") - own_bytes("VmRSS:");
  double machines_need = 0;
  for (const std::string& message : world.all_gather(to_message(std::pair(machine, need)), site)) {
    const auto [where, theirs] = from_message<std::pair<std::string, double>>(message);
    if (where == machine) machines_need += theirs;
  }
  const double peak = own_bytes("VmPeak:") + more;
  const bool fits = machines_need <= free_bytes() && peak <= limit_on(RLIMIT_AS) &&
                    peak - own_bytes("VmSize:") + own_bytes("VmData:") <= limit_on(RLIMIT_DATA);
  return world.mean(fits ? 0.0 : 1.0, 1, site) == 0;
}

}  // namespace lockstep::detail
