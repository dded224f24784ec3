#include "net/socket.h"

#include <ifaddrs.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <memory>
#include <stdexcept>
#include <system_error>

namespace lockstep::detail {
namespace {

/// A frame is the type, two bytes of length, and the body.
constexpr std::size_t kFrameHead = 3;
constexpr std::size_t kMaxBody = 0xffff;

using Addresses = std::unique_ptr<addrinfo, decltype(&freeaddrinfo)>;

Addresses resolve(const std::string& host, int port) {
  addrinfo hints{};
  hints.ai_socktype = SOCK_STREAM;
  addrinfo* list = nullptr;
  if (const int error = getaddrinfo(host.c_str(), std::to_string(port).c_str(), &hints, &list)) {
    throw std::runtime_error(gai_strerror(error));
  }
  return {list, &freeaddrinfo};
}

std::pair<std::string, int> numeric_end(const sockaddr* address, socklen_t length) {
  std::array<char, NI_MAXHOST> host{};
  std::array<char, NI_MAXSERV> port{};
  if (const int error = getnameinfo(address, length, host.data(), host.size(), port.data(),
                                    port.size(), NI_NUMERICHOST | NI_NUMERICSERV)) {
    throw std::runtime_error(gai_strerror(error));
  }
  return {host.data(), std::stoi(port.data())};
}

void enable(const Socket& socket, int level, int option) {
  const int on = 1;
  setsockopt(socket.fd(), level, option, &on, sizeof on);
}

Socket open_socket(const addrinfo& address) {
  return Socket(socket(address.ai_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
}

/// Retrying on a local port that nobody listens on can make a socket connect to itself.
bool is_self_connected(const Socket& socket, const addrinfo& peer) {
  return socket.local_end() == numeric_end(peer.ai_addr, peer.ai_addrlen);
}

/// Each with its interface's name.
std::vector<std::pair<std::string, std::string>> own_addresses() {
  ifaddrs* list = nullptr;
  if (getifaddrs(&list) != 0) return {};
  const std::unique_ptr<ifaddrs, decltype(&freeifaddrs)> owner(list, &freeifaddrs);
  std::vector<std::pair<std::string, std::string>> addresses;
  for (const ifaddrs* entry = list; entry != nullptr; entry = entry->ifa_next) {
    const int family = entry->ifa_addr != nullptr ? entry->ifa_addr->sa_family : AF_UNSPEC;
    if (family != AF_INET && family != AF_INET6) continue;
    const socklen_t length = family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6);
    addresses.emplace_back(entry->ifa_name, numeric_end(entry->ifa_addr, length).first);
  }
  return addresses;
}

Socket listen_on_first(const Addresses& list) {
  int error = 0;
  for (const addrinfo* address = list.get(); address != nullptr; address = address->ai_next) {
    Socket socket = open_socket(*address);
    enable(socket, SOL_SOCKET, SO_REUSEADDR);
    if (bind(socket.fd(), address->ai_addr, address->ai_addrlen) == 0 &&
        listen(socket.fd(), SOMAXCONN) == 0) {
      return socket;
    }
    error = errno;
    if (error == EADDRINUSE) break;
  }
  throw std::system_error(error, std::generic_category());
}

}  // namespace

Socket::~Socket() {
  if (fd_ >= 0) close(fd_);
}

std::pair<std::string, int> Socket::local_end() const {
  sockaddr_storage address{};
  socklen_t length = sizeof address;
  getsockname(fd_, reinterpret_cast<sockaddr*>(&address), &length);
  return numeric_end(reinterpret_cast<sockaddr*>(&address), length);
}

bool is_loopback(const std::string& numeric_address) {
  return numeric_address.starts_with("127.") || numeric_address == "::1";
}

std::vector<std::string> outward_addresses(const std::string& network_interface) {
  std::vector<std::string> addresses;
  for (const auto& [name, address] : own_addresses()) {
    if (is_loopback(address) || address.find(':') != std::string::npos) continue;
    if (network_interface.empty() || network_interface == name) addresses.push_back(address);
  }
  return addresses;
}

std::string interface_of(const std::string& numeric_address) {
  for (const auto& [name, address] : own_addresses()) {
    if (address == numeric_address || (is_loopback(address) && is_loopback(numeric_address)))
      return name;
  }
  return {};
}

Socket listen_on(const std::string& host, int port) {
  Addresses list(nullptr, &freeaddrinfo);
  try {
    list = resolve(host, port);
  } catch (const std::runtime_error&) {
    return listen_on_first(resolve(kAnyAddress, port));
  }
  // Debian maps a machine's own name to 127.0.1.1, which other machines cannot reach.
  const std::string first = numeric_end(list->ai_addr, list->ai_addrlen).first;
  if (is_loopback(first) && host != first && host != "localhost") list = resolve(kAnyAddress, port);
  try {
    return listen_on_first(list);
  } catch (const std::system_error& error) {
    if (error.code().value() != EADDRNOTAVAIL || is_loopback(first)) throw;
    return listen_on_first(resolve(list->ai_family == AF_INET6 ? "::" : kAnyAddress, port));
  }
}

Socket accept_from(const Socket& listener) {
  Socket socket(accept4(listener.fd(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC));
  if (socket) {
    enable(socket, IPPROTO_TCP, TCP_NODELAY);
  } else if (errno == EMFILE || errno == ENFILE) {
    throw std::system_error(errno, std::generic_category(), "raise `ulimit -n`");
  }
  return socket;
}

Socket connect_to(const std::string& host, int port, std::chrono::milliseconds timeout) {
  const Addresses list = resolve(host, port);
  int error = 0;
  for (const addrinfo* address = list.get(); address != nullptr; address = address->ai_next) {
    Socket socket = open_socket(*address);
    error = connect(socket.fd(), address->ai_addr, address->ai_addrlen) == 0 ? 0 : errno;
    if (error == EINPROGRESS) {
      pollfd wait{socket.fd(), POLLOUT, 0};
      socklen_t length = sizeof error;
      error = ETIMEDOUT;
      if (poll(&wait, 1, static_cast<int>(timeout.count())) > 0) {
        getsockopt(socket.fd(), SOL_SOCKET, SO_ERROR, &error, &length);
      }
    }
    if (error == 0 && is_self_connected(socket, *address)) error = ECONNREFUSED;
    if (error == 0) {
      enable(socket, IPPROTO_TCP, TCP_NODELAY);
      return socket;
    }
  }
  throw std::system_error(error, std::generic_category());
}

void wait_readable(const std::vector<int>& fds, std::chrono::milliseconds timeout) {
  std::vector<pollfd> waits;
  waits.reserve(fds.size());
  for (const int fd : fds) waits.push_back({fd, POLLIN, 0});
  poll(waits.data(), waits.size(), static_cast<int>(timeout.count()));
}

void Link::send(char type, const std::string& body) {
  if (!open()) return;
  const std::size_t length = std::min(body.size(), kMaxBody);
  outbox_ += {type, static_cast<char>(length >> 8), static_cast<char>(length & 0xff)};
  outbox_.append(body, 0, length);
  flush();
}

void Link::flush() {
  if (outbox_.empty()) return;
  const auto sent = ::send(socket_.fd(), outbox_.data(), outbox_.size(), MSG_NOSIGNAL);
  if (sent > 0) outbox_.erase(0, sent);
}

std::optional<Message> Link::receive() {
  while (true) {
    if (inbox_.size() >= kFrameHead) {
      const std::size_t length = static_cast<unsigned char>(inbox_[1]) * std::size_t{256} +
                                 static_cast<unsigned char>(inbox_[2]);
      if (inbox_.size() >= kFrameHead + length) {
        Message message{inbox_[0], inbox_.substr(kFrameHead, length)};
        inbox_.erase(0, kFrameHead + length);
        return message;
      }
    }
    if (!open()) return std::nullopt;
    flush();
    std::array<char, 4096> block;  // NOLINT(*-member-init): recv fills it
    const auto got = recv(socket_.fd(), block.data(), block.size(), 0);
    if (got > 0) {
      inbox_.append(block.data(), got);
    } else if (got < 0 && (errno == EAGAIN || errno == EINTR)) {
      return std::nullopt;
    } else {
      socket_ = Socket();
    }
  }
}

}  // namespace lockstep::detail
