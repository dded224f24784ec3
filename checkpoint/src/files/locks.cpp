#include <fcntl.h>
#include <lockstep/checkpoint/detail/locks.h>
#include <lockstep/core/detail/files.h>
#include <lockstep/core/detail/hash.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <future>
#include <thread>

namespace lockstep::detail {

namespace fs = std::filesystem;
using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

class TouchedFile {
 public:
  explicit TouchedFile(fs::path path)
      : path_(std::move(path)),
        descriptor_(::open(path_.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666)) {
    if (descriptor_ < 0) throw_errno(errno);
  }
  ~TouchedFile() {
    done_.set_value();
    if (toucher_.joinable()) toucher_.join();
    ::close(descriptor_);
  }
  TouchedFile(const TouchedFile&) = delete;
  TouchedFile& operator=(const TouchedFile&) = delete;

  bool set(short type, off_t byte) const {
    struct flock lock {};
    lock.l_type = type;
    lock.l_start = byte;
    lock.l_len = 1;
    return ::fcntl(descriptor_, F_OFD_SETLK, &lock) == 0 || (errno != EAGAIN && errno != EACCES);
  }

  enum class Wait : std::uint8_t { locked, touched, frozen };
  /// Until it has that byte's lock, or it knows whether its holder is alive.
  Wait try_for(off_t byte, Clock::duration patience) const {
    const auto before = time();
    for (const auto end = Clock::now() + patience; !set(F_WRLCK, byte);
         std::this_thread::sleep_for(20ms)) {
      if (time() != before) return Wait::touched;
      if (Clock::now() > end) return Wait::frozen;
    }
    return Wait::locked;
  }

  void keep_touching(Clock::duration period) {
    toucher_ = std::thread([this, period, done = done_.get_future()] {
      do {
        ::futimens(descriptor_, nullptr);
      } while (done.wait_for(period) != std::future_status::ready);
    });
  }

 private:
  /// NFS looks a file's times up anew only when it is opened.
  std::pair<long, long> time() const {
    struct stat status {};
    const int fresh = ::open(path_.c_str(), O_RDONLY | O_CLOEXEC);
    if (fresh >= 0 && ::fstat(fresh, &status) != 0) status = {};
    if (fresh >= 0) ::close(fresh);
    return {status.st_mtim.tv_sec, status.st_mtim.tv_nsec};
  }

  fs::path path_;
  int descriptor_;
  std::promise<void> done_;
  std::thread toucher_;
};

namespace {

/// It names the last run to claim the root, and that run's process. The lock on byte 0 guards that,
/// and a live run has the lock on a byte of its own.
constexpr const char* kClaimFile = ".lockstep-writer";
constexpr const char* kTurnFile = ".lockstep-rescue";

off_t byte_of(const std::string& run) {
  return static_cast<off_t>(1 + Hash().add(run).value() % (1U << 30U));
}

}  // namespace

std::string unique_mark() {
  return temporary_in("").string().substr(kTemporaryPrefix.size());
}

std::string last_claimant(const fs::path& root) {
  std::string run;
  std::ifstream(root / kClaimFile) >> run;
  return run;
}

Claim::Claim(fs::path root, std::string run) : root_(std::move(root)), run_(std::move(run)) {}
Claim::~Claim() = default;

void Claim::renew(const Descent& descent) {
  if (std::exchange(line_, descent.line) != descent.line) settled.clear();
  if (file_ && last_claimant(root_) == run_) return;
  file_.reset();
  settled.clear();
  naming_file("write", root_, [&] {
    static const std::string this_process = unique_mark();
    constexpr auto kPatience = 3s;
    create_durably(root_);
    auto file = std::make_unique<TouchedFile>(root_ / kClaimFile);
    // A touch means that whoever came first has written its name.
    file->try_for(0, kPatience);
    std::string holder, process;
    std::ifstream(root_ / kClaimFile) >> holder >> process;
    const bool inherits =
        holder == run_ ||
        (process == this_process && std::ranges::any_of(descent.earlier, [&](const auto& line) {
           return line.first.starts_with(holder);
         }));
    if (!holder.empty() && !inherits &&
        file->try_for(byte_of(holder), kPatience) == TouchedFile::Wait::touched) {
      throw FileFault(
          "another run that is still alive saves there; end that run, or destroy its plugin, or "
          "give this one a folder of its own");
    }
    file->set(F_UNLCK, byte_of(holder));
    file->set(F_WRLCK, byte_of(run_));
    if (!(std::ofstream(root_ / kClaimFile) << run_ << ' ' << this_process << std::endl))
      throw_errno(errno);
    file->keep_touching(500ms);
    file->set(F_UNLCK, 0);
    file_ = std::move(file);
  });
}

// When the holder stops touching, those who wait move on to the lock on the next byte, so that
// again only one of them goes ahead.
Scope wait_for_turn(const fs::path& root, std::chrono::duration<double> limit) {
  auto file = naming_file("write", root, [&] {
    create_durably(root);
    return std::make_shared<TouchedFile>(root / kTurnFile);
  });
  const auto start = Clock::now();
  for (off_t byte = 0; Clock::now() - start < limit;) {
    // Some file systems keep times in whole seconds.
    const auto outcome = file->try_for(byte, 1500ms);
    if (outcome == TouchedFile::Wait::locked) break;
    if (outcome == TouchedFile::Wait::frozen) ++byte;
  }
  file->keep_touching(200ms);
  return Scope([kept = std::move(file)]() mutable { kept.reset(); });
}

}  // namespace lockstep::detail
