// NCCL's collectives. The ranks meet in a file that all of them map. A transfer stays on its stream
// until every rank has come, or until an abort.
//
// An aborted NCCL kernel stops waiting, but still tells the next rank in the ring that its data is
// there. So here too that rank's transfer ends with stale numbers, though it has not aborted.

#include <fcntl.h>
#include <nccl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <map>
#include <span>

#include "simulator/device/machine.h"
#include "simulator/halves.h"

using namespace lockstep::simulator;

namespace {

constexpr std::size_t kPieceBytes = 1 << 20;

/// One rank's part of the file.
struct Mailbox {
  /// Is not 0 once the rank has come.
  std::atomic<std::size_t> gpu;
  /// Counts of the pieces that it has offered, and that it has read from all.
  std::atomic<std::int64_t> offered;
  std::atomic<std::int64_t> read;
  /// The number of the last transfer that it ended without waiting, counted from 1.
  std::atomic<std::int64_t> gave_up;
  std::size_t call;
  std::array<std::byte, kPieceBytes> piece;
};

}  // namespace

struct ncclComm {
  Mailbox& own() const { return ranks[rank]; }
  bool all_have(std::atomic<std::int64_t> Mailbox::*count, std::int64_t least) const {
    return std::ranges::all_of(ranks, [&](const Mailbox& one) { return one.*count >= least; });
  }

  std::span<Mailbox> ranks;
  int rank;
  int device;
  std::atomic<bool> aborted = false;
  std::atomic<std::int64_t> started = 0;
  std::int64_t ended = 0;
  /// Each transfer that is still queued has a copy.
  std::shared_ptr<void> pending = std::make_shared<bool>();
};

namespace {

/// Takes in `size` bytes of one rank's input, from that offset on.
using Take = std::function<void(std::byte* output, int rank, const std::byte* piece,
                                std::size_t offset, std::size_t size)>;

struct Collective {
  bool operator()(Reach& reach, Note& /*note*/) {
    if (comm->ended + 1 < number && !comm->aborted) return false;
    const int size = static_cast<int>(comm->ranks.size());
    for (; offset < bytes; offset += kPieceBytes, offered = false) {
      const bool gives_up =
          comm->aborted || comm->ranks[(comm->rank + size - 1) % size].gave_up >= number;
      if (gives_up) comm->own().gave_up = number;
      if (!gives_up && !exchange(reach)) return false;
      std::byte* const out = output_bytes > 0 ? reach.own(output, output_bytes) : nullptr;
      for (int r = 0; r < size; ++r) take(out, r, comm->ranks[r].piece.data(), offset, length());
      comm->own().read = comm->own().offered.load();
    }
    comm->ended = number;
    return true;
  }

  std::size_t length() const { return std::min(kPieceBytes, bytes - offset); }

  /// Whether every rank has offered the present piece.
  bool exchange(Reach& reach) {
    Mailbox& own = comm->own();
    if (!offered) {
      if (!comm->all_have(&Mailbox::read, own.offered)) return false;
      std::memcpy(own.piece.data(), reach.own(input, bytes) + offset, length());
      own.call = call;
      ++own.offered;
      offered = true;
    }
    if (!comm->all_have(&Mailbox::offered, own.offered)) return false;
    for (const Mailbox& other : comm->ranks) {
      if (other.call != call) throw Fault("the ranks are in different NCCL calls");
    }
    return true;
  }

  ncclComm* comm;
  std::uintptr_t input;
  std::size_t bytes;
  std::uintptr_t output;
  std::size_t output_bytes;
  Take take;
  std::size_t call = 0;
  std::int64_t number = 0;
  std::shared_ptr<void> pending{};
  std::size_t offset = 0;
  bool offered = false;
};

/// `detail` is what the ranks must agree on, beside the name and the size.
ncclResult_t start(const std::string& name, int detail, cudaStream_t handle, Collective work) {
  ncclComm& comm = *work.comm;
  if (comm.aborted) return ncclInvalidUsage;
  Machine& machine = Machine::get();
  const Lock lock(machine.mutex);
  CUstream_st& stream = machine.stream(handle);
  if (stream.end.capture) unmodelled("NCCL inside a capture");
  if (machine.scheduler.failed || stream.device != comm.device) return ncclUnhandledCudaError;
  work.call = std::hash<std::string>()(name + std::to_string(detail)) + work.bytes;
  work.number = ++comm.started;
  work.pending = comm.pending;
  const auto bytes = static_cast<std::int64_t>(work.bytes);
  machine.push(stream, {{.kind = "nccl", .name = name, .bytes = bytes}, std::move(work)});
  return ncclSuccess;
}

/// Calls `use` with a value of that type.
template <typename Use>
auto for_nccl_type(ncclDataType_t type, const Use& use) {
  if (type == ncclInt8) return use(std::int8_t{});
  if (type == ncclUint8) return use(std::uint8_t{});
  if (type == ncclInt32) return use(std::int32_t{});
  if (type == ncclInt64) return use(std::int64_t{});
  if (type == ncclFloat16) return use(c10::Half{});
  if (type == ncclBfloat16) return use(c10::BFloat16{});
  if (type == ncclFloat32) return use(float{});
  if (type == ncclFloat64) return use(double{});
  unmodelled("NCCL's data type " + std::to_string(type));
}

std::size_t bytes_in(std::size_t count, ncclDataType_t type) {
  return count * for_nccl_type(type, [](auto value) { return sizeof value; });
}

/// Each rank's share is rounded in, as it is at each hop of a ring.
template <typename T>
Take reduction(ncclRedOp_t op) {
  if (op != ncclSum && op != ncclProd && op != ncclMax && op != ncclMin) {
    unmodelled("NCCL's operation " + std::to_string(op));
  }
  return [op](std::byte* output, int rank, const std::byte* piece, std::size_t offset,
              std::size_t size) {
    // Integers wrap.
    using Exact = std::conditional_t<std::is_integral_v<T>, std::uint64_t, T>;
    T* const totals = reinterpret_cast<T*>(output + offset);
    for (std::size_t k = 0; k < size / sizeof(T); ++k) {
      const T share = reinterpret_cast<const T*>(piece)[k];
      T& total = totals[k];
      total = rank == 0        ? share
              : op == ncclSum  ? T(Exact(total) + Exact(share))
              : op == ncclProd ? T(Exact(total) * Exact(share))
              : op == ncclMax  ? std::max(total, share)
                               : std::min(total, share);
    }
  };
}

/// The sends and receives of the group that is open on this thread. Only an all-to-all is modelled,
/// whose pieces lie in the order of the ranks.
struct Group {
  struct Piece {
    std::uintptr_t address = 0;
    std::size_t bytes = 0;
  };
  ncclComm* comm = nullptr;
  cudaStream_t stream = nullptr;
  std::map<int, Piece> sent{}, received{};

  /// Each rank offers all of its input, and takes its own piece of each.
  Collective all_to_all() const {
    const auto join = [](const std::map<int, Piece>& pieces, int end) {
      Piece whole;
      for (const auto& [peer, piece] : pieces) {
        if (peer >= end || piece.bytes == 0) continue;
        if (whole.bytes == 0) whole.address = piece.address;
        if (piece.address != whole.address + whole.bytes) unmodelled("scattered sends or receives");
        whole.bytes += piece.bytes;
      }
      return whole;
    };
    const auto size = static_cast<int>(comm->ranks.size());
    const Piece input = join(sent, size);
    const Piece output = join(received, size);
    const Take take = [first = join(sent, comm->rank).bytes, bytes = output.bytes / size](
                          std::byte* all, int rank, const std::byte* piece, std::size_t offset,
                          std::size_t length) {
      const std::size_t begin = std::max(first, offset);
      const std::size_t end = std::min(first + bytes, offset + length);
      if (begin < end)
        std::memcpy(all + rank * bytes + begin - first, piece + begin - offset, end - begin);
    };
    return {comm, input.address, input.bytes, output.address, output.bytes, take};
  }
};

thread_local Group group;

ncclResult_t await_transfers(const ncclComm& comm) {
  while (comm.pending.use_count() > 1) std::this_thread::sleep_for(std::chrono::milliseconds(1));
  return ncclSuccess;
}

}  // namespace

extern "C" {

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  *id = {};
  const std::string name = "/lockstep-nccl-" + std::to_string(getpid()) + "-" +
                           std::to_string(Clock::now().time_since_epoch().count());
  name.copy(id->internal, sizeof id->internal - 1);
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* made, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t* config) {
  if (config != nullptr && config->blocking == 0) unmodelled("a communicator that does not block");
  const std::size_t bytes = size * sizeof(Mailbox);
  const int file = shm_open(id.internal, O_RDWR | O_CREAT, 0600);
  if (file < 0) return ncclSystemError;
  void* shared = posix_fallocate(file, 0, static_cast<off_t>(bytes)) == 0
                     ? mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0)
                     : MAP_FAILED;
  close(file);
  if (shared == MAP_FAILED) return ncclSystemError;
  const std::span ranks(static_cast<Mailbox*>(shared), size);
  *made = new ncclComm{ranks, rank, host_thread().device};

  // NCCL tells machines apart by this variable, where it is set.
  const char* host = std::getenv("NCCL_HOSTID");
  ranks[rank].gpu = std::hash<std::string>()(host != nullptr ? host : "") +
                    visible_gpus().at(host_thread().device);
  std::set<std::size_t> gpus;
  for (const Mailbox& other : ranks) {
    while (other.gpu == 0) std::this_thread::sleep_for(std::chrono::milliseconds(1));
    gpus.insert(other.gpu);
  }
  shm_unlink(id.internal);
  if (gpus.size() == ranks.size()) return ncclSuccess;
  complain("two of NCCL's ranks have the same GPU");
  return ncclInvalidUsage;
}

ncclResult_t ncclAllReduce(const void* input, void* output, std::size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  const std::size_t bytes = bytes_in(count, type);
  const Take take = for_nccl_type(type, [&]<typename T>(T) { return reduction<T>(op); });
  return start("all_reduce", static_cast<int>(type) * ncclNumOps + op, stream,
               {comm, address_of(input), bytes, address_of(output), bytes, take});
}

ncclResult_t ncclBcast(void* data, std::size_t count, ncclDataType_t type, int root,
                       ncclComm_t comm, cudaStream_t stream) {
  const std::size_t bytes = bytes_in(count, type);
  const Take take = [root, own = comm->rank](std::byte* output, int rank, const std::byte* piece,
                                             std::size_t offset, std::size_t size) {
    if (rank == root && own != root) std::memcpy(output + offset, piece, size);
  };
  return start("broadcast", root, stream,
               {comm, address_of(data), bytes, address_of(data), bytes, take});
}

ncclResult_t ncclAllGather(const void* input, void* output, std::size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream) {
  const std::size_t bytes = bytes_in(count, type);
  const Take take = [bytes](std::byte* all, int rank, const std::byte* piece, std::size_t offset,
                            std::size_t size) {
    std::memcpy(all + rank * bytes + offset, piece, size);
  };
  return start(
      "all_gather", 0, stream,
      {comm, address_of(input), bytes, address_of(output), bytes * comm->ranks.size(), take});
}

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  return await_transfers(*comm);
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  await_transfers(*comm);
  munmap(comm->ranks.data(), comm->ranks.size_bytes());
  delete comm;
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  comm->aborted = true;
  return ncclCommDestroy(comm);
}

/// A lost peer shows as a transfer that never ends, as it does over NVLink.
ncclResult_t ncclCommGetAsyncError(ncclComm_t /*comm*/, ncclResult_t* error) {
  *error = ncclSuccess;
  return ncclSuccess;
}

ncclResult_t ncclCommCount(ncclComm_t comm, int* count) {
  *count = static_cast<int>(comm->ranks.size());
  return ncclSuccess;
}

/// Collectives start in the order of their calls anyway.
ncclResult_t ncclGroupStart() {
  return ncclSuccess;
}

ncclResult_t ncclSend(const void* input, std::size_t count, ncclDataType_t type, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
  group.comm = comm;
  group.stream = stream;
  group.sent[peer] = {address_of(input), bytes_in(count, type)};
  return ncclSuccess;
}

ncclResult_t ncclRecv(void* output, std::size_t count, ncclDataType_t type, int peer,
                      ncclComm_t /*comm*/, cudaStream_t /*stream*/) {
  group.received[peer] = {address_of(output), bytes_in(count, type)};
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  const Group ended = std::exchange(group, {});
  if (ended.comm == nullptr) return ncclSuccess;
  return start("all_to_all", 0, ended.stream, ended.all_to_all());
}

const char* ncclGetLastError(ncclComm_t /*comm*/) {
  return "see what the simulated GPU has printed";
}

}  // extern "C"
