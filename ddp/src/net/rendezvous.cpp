#include "net/rendezvous.h"

#include <lockstep/ddp/error.h>

#include <algorithm>
#include <list>
#include <sstream>
#include <thread>

#include "net/ranks.h"

namespace lockstep::detail {
namespace {

using namespace std::chrono_literals;

/// Names the protocol, so that strangers and other versions are not taken for ranks.
constexpr const char* kGreeting = "lockstep/1";

constexpr auto kLoopbackPatience = 10s;

std::string endpoint(const WorldOptions& options, int port) {
  return options.address + ":" + std::to_string(port);
}

/// Rank 0's side.
class Host {
 public:
  Host(const WorldOptions& options, const PortDirectory* directory, Socket listener)
      : options_(options), listener_(std::move(listener)), links_(options.size) {
    if (listener_) return;
    const int port = directory != nullptr ? 0 : options.port;
    try {
      listener_ = listen_on(options.address, port);
    } catch (const std::runtime_error& error) {
      throw RendezvousError("rank 0 cannot listen on " + endpoint(options, port) + " (" +
                                error.what() +
                                "); MASTER_PORT must be free, and only one process may be rank 0",
                            {0});
    }
    if (directory != nullptr) directory->publish(listener_.local_end().second);
  }

  Meeting run() {
    const auto start = Clock::now();
    auto report_at = options_.limits.report;
    while (!missing().empty() && !refusal_) {
      const Seconds waited = Clock::now() - start;
      if (waited > options_.limits.rendezvous) {
        refuse(name_ranks(missing()) + " did not reach " + address() + " within " +
                   name_duration(options_.limits.rendezvous) +
                   "; check that every rank was started with this address and port, or raise "
                   "LOCKSTEP_RENDEZVOUS_SECONDS",
               missing());
      } else if (waited > report_at) {
        options_.log("waiting for " + name_ranks(missing()) + " to reach " + address());
        report_at *= 2;
      }
      if (waited > std::min<Seconds>(kLoopbackPatience, options_.limits.rendezvous / 3)) widen();
      poll();
    }
    if (refusal_) fail();
    return finish();
  }

 private:
  std::string address() const { return endpoint(options_, listener_.local_end().second); }

  std::vector<int> missing() const {
    std::vector<int> ranks;
    for (int rank = 1; rank < options_.size; ++rank) {
      if (!links_[rank].open()) ranks.push_back(rank);
    }
    return ranks;
  }

  /// Some operators tell rank 0 "localhost", and the others its real name. That looks like a run on
  /// one machine, until nobody comes.
  void widen() {
    const auto [own, port] = listener_.local_end();
    if (options_.address != "localhost" || !is_loopback(own) || !strangers_.empty() ||
        std::ssize(missing()) < options_.size - 1) {
      return;
    }
    options_.log(
        "no rank has come to localhost, so rank 0 now listens on every interface; to keep a run on "
        "one machine, set MASTER_ADDR=127.0.0.1");
    listener_ = Socket();
    listener_ = listen_on(kAnyAddress, port);
  }

  void refuse(const std::string& message, std::vector<int> ranks) {
    if (!refusal_) refusal_.emplace(message, std::move(ranks));
  }

  void poll() {
    std::vector<int> fds{listener_.fd()};
    for (const Link& link : strangers_) fds.push_back(link.socket().fd());
    wait_readable(fds, 50ms);
    while (Socket socket = accept_from(listener_)) strangers_.emplace_back(std::move(socket));
    // A rank that gave up and was started again takes its old place.
    for (Link& link : links_) link.receive();
    strangers_.remove_if([this](Link& link) {
      const auto message = link.receive();
      if (message && message->type == Message::kHello) admit(link, message->body);
      return message || !link.open();
    });
  }

  void admit(Link& link, const std::string& hello) {
    std::istringstream words(hello);
    std::string greeting;
    int rank = 0;
    int size = 0;
    if (!(words >> greeting >> rank >> size) || greeting != kGreeting) return;
    const std::string who = "rank " + std::to_string(rank);
    std::string run;
    std::getline(words.ignore(), run, '\0');
    if (!run.empty() && !options_.run_id.empty() && run != options_.run_id) {
      refuse(
          who + " is of the run '" + run + "', and rank 0 of '" + options_.run_id +
              "'; give each run its own MASTER_PORT, or if these are one run, give all its ranks "
              "the same LOCKSTEP_RUN_ID",
          {rank});
    } else if (size != options_.size) {
      refuse(who + " was told that there are " + std::to_string(size) + " ranks, and rank 0 " +
                 std::to_string(options_.size) + "; give all the same WORLD_SIZE",
             {rank});
    } else if (rank <= 0 || rank >= size || links_[rank].open()) {
      refuse("two processes claim to be " + who + "; give each its own RANK from 0 to " +
                 std::to_string(size - 1) + ", and each run its own MASTER_PORT",
             {rank});
    } else {
      links_[rank] = std::move(link);
      return;
    }
    refused_.push_back(std::move(link));
  }

  /// Stays a moment for ranks that are still starting, so that they learn the reason too.
  [[noreturn]] void fail() {
    const auto until = Clock::now() + 2s;
    while (missing().size() > refused_.size() && Clock::now() < until) poll();
    for (Link& link : links_) link.send(Message::kRefuse, refusal_->what());
    for (Link& link : refused_) link.send(Message::kRefuse, refusal_->what());
    throw RendezvousError(*refusal_);
  }

  Meeting finish() {
    Meeting meeting;
    for (int rank = 1; rank < options_.size; ++rank) {
      if (meeting.own_address.empty() || is_loopback(meeting.own_address)) {
        meeting.own_address = links_[rank].socket().local_end().first;
      }
    }
    meeting.store_address = meeting.own_address;
    const bool one_machine = is_loopback(meeting.own_address);
    meeting.store_listener =
        listen_on(one_machine ? meeting.own_address : listener_.local_end().first, 0);
    meeting.store_port = meeting.store_listener.local_end().second;
    listener_ = Socket();
    // A service or a NAT passes on only the first port, so each rank learns where it really came.
    for (Link& link : links_) {
      if (!link.open()) continue;
      link.send(Message::kGo,
                std::to_string(meeting.store_port) + " " + meeting.own_address + " " +
                    (one_machine ? meeting.own_address : link.socket().local_end().first));
    }
    meeting.links = std::move(links_);
    return meeting;
  }

  const WorldOptions& options_;
  Socket listener_;
  std::vector<Link> links_;
  std::list<Link> strangers_;
  std::vector<Link> refused_;
  std::optional<RendezvousError> refusal_;
};

Meeting accept_go(Link link, const std::string& body) {
  Meeting meeting;
  std::string main_address;
  std::istringstream(body) >> meeting.store_port >> main_address >> meeting.store_address;
  meeting.own_address = link.socket().local_end().first;
  // This rank shares rank 0's machine, and others may not.
  if (is_loopback(meeting.own_address)) meeting.own_address = main_address;
  meeting.links.push_back(std::move(link));
  return meeting;
}

/// The other ranks' side.
Meeting visit_host(const WorldOptions& options, const PortDirectory* directory) {
  const auto start = Clock::now();
  auto report_at = options.limits.report;
  // Once connected, rank 0's verdict is the better message, and its limit may have begun later.
  Seconds limit = options.limits.rendezvous;
  std::string trouble = "it has not published its port";
  int port = options.port;
  Link link;
  while (Clock::now() - start < limit) {
    if (!link.open()) {
      try {
        if (const int found = directory != nullptr ? directory->look_up() : port; found != 0) {
          port = found;
          link = Link(connect_to(options.address, port, 2s));
          link.send(Message::kHello, std::string(kGreeting) + " " + std::to_string(options.rank) +
                                         " " + std::to_string(options.size) + " " + options.run_id);
          trouble = "what listens there does not answer as rank 0";
          limit = 2 * options.limits.rendezvous + 3s;
        }
      } catch (const std::runtime_error& error) {
        trouble = error.what();
        limit = options.limits.rendezvous;
      }
    }
    wait_readable({link.socket().fd()}, 50ms);
    if (const auto message = link.receive()) {
      if (message->type == Message::kGo) return accept_go(std::move(link), message->body);
      if (message->type == Message::kRefuse) throw RendezvousError(message->body, {});
    }
    if (!link.open()) std::this_thread::sleep_for(10ms);
    if (!link.open() && Clock::now() - start > report_at) {
      options.log("waiting for rank 0 at " + endpoint(options, port) + " (" + trouble + ")");
      report_at *= 2;
    }
  }
  throw RendezvousError("rank 0 could not be reached at " + endpoint(options, port) + " within " +
                            name_duration(options.limits.rendezvous) + " (" + trouble +
                            "); check that it was started, and MASTER_ADDR and MASTER_PORT",
                        {0});
}

}  // namespace

/// Left alone, NCCL may choose a container's bridge. With InfiniBand it finds the better network.
std::string nccl_interface(const WorldOptions& options, const std::string& own_address,
                           bool has_infiniband) {
  std::string name = options.network_interface;
  if (name.empty() && (!has_infiniband || is_loopback(own_address)))
    name = interface_of(own_address);
  return name.empty() ? name : "=" + name;
}

Meeting meet_ranks(const WorldOptions& options, const PortDirectory* directory, Socket listener) {
  return options.rank == 0 ? Host(options, directory, std::move(listener)).run()
                           : visit_host(options, directory);
}

}  // namespace lockstep::detail
