#pragma once

// Every rank connects to rank 0, which checks who has come. A TCPStore alone could not say which
// rank is missing or doubled, and its clients block for ever on a frozen server.

#include <lockstep/ddp/world_options.h>

#include <functional>
#include <string>
#include <vector>

#include "net/socket.h"

namespace lockstep::detail {

/// How ranks learn rank 0's port when a launcher occupies the configured one.
struct PortDirectory {
  std::function<void(int)> publish;
  /// 0 while there is none.
  std::function<int()> look_up;
};

struct Meeting {
  /// On rank 0, one for each rank, the first unused. Elsewhere, the one to rank 0.
  std::vector<Link> links;
  /// An address of this machine that the other ranks can reach.
  std::string own_address;
  /// Where the TCPStore is to be; rank 0 already listens there.
  std::string store_address;
  int store_port = 0;
  Socket store_listener;
};

/// What NCCL_SOCKET_IFNAME is to be; empty to leave the choice to NCCL.
std::string nccl_interface(const WorldOptions& options, const std::string& own_address,
                           bool has_infiniband);

/// Throws RendezvousError. `options.log` is set. Rank 0 may have its `listener` already.
Meeting meet_ranks(const WorldOptions& options, const PortDirectory* directory, Socket listener);

}  // namespace lockstep::detail
