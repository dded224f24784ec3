// WorldOptions::from_env: what each launcher tells its ranks.
#include <lockstep/core/error.h>
#include <lockstep/ddp/world_options.h>
#include <sys/socket.h>

#include <charconv>
#include <cstdint>
#include <cstdlib>

#include "host_list.h"

namespace lockstep::environment {
namespace {

constexpr const char* kLoopback = "127.0.0.1";
constexpr int kMostProcesses = 1 << 20;

std::optional<std::string> variable(const char* name) {
  const char* value = std::getenv(name);
  if (value == nullptr || *value == '\0') return std::nullopt;
  return value;
}

[[noreturn]] void refuse_variable(const char* name, const std::string& expected) {
  const auto value = variable(name);
  throw UsageError(std::string("the environment variable ") + name +
                   (value ? " is '" + *value + "'" : " is not set") + "; it must be " + expected);
}

template <typename Number>
Number number_in(const char* name, Number least, Number most, const std::string& expected) {
  const std::string text = variable(name).value_or("");
  Number value{};
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc() || *end != '\0' || !(value >= least && value <= most)) {
    refuse_variable(name, expected);
  }
  return value;
}

void read_ranks(WorldOptions& options, const char* rank, const char* size, const char* local_rank) {
  options.size = number_in(size, 1, kMostProcesses, "the number of ranks, from 1");
  const std::string range = "from 0 to " + std::to_string(options.size - 1) + ", as " + size +
                            " is " + std::to_string(options.size);
  options.rank = number_in(rank, 0, options.size - 1, range);
  if (variable(local_rank)) {
    options.local_rank = number_in(local_rank, 0, kMostProcesses, "a number from 0");
  }
}

int given_port() {
  return number_in("MASTER_PORT", 1, 65535, "a free port on rank 0's host, from 1 to 65535");
}

// Jobs that share a host must not meet. The range is below the ports that Linux hands out.
int port_for_job(const std::string& job) {
  if (variable("MASTER_PORT")) return given_port();
  uint32_t hash = 0;
  for (const unsigned char c : job) hash = (hash * 131 + c) % 9973;
  return static_cast<int>(20000 + hash);
}

// `one_host` is what the launcher's variables say, if anything.
void place_rank_0(WorldOptions& options, std::optional<bool> one_host) {
  if (one_host == true) options.address = kLoopback;
  // Some operators tell rank 0 "localhost", and the others its real name.
  if (one_host == false && options.rank == 0 && options.address == "localhost") {
    options.address = "0.0.0.0";
  }
}

// Nothing if `name` is not set.
std::optional<bool> equals(const char* name, int number) {
  const auto value = variable(name);
  return value ? std::optional(*value == std::to_string(number)) : std::nullopt;
}

// lockstep-run, torchrun, or variables set by hand.
void read_torch_variables(WorldOptions& options) {
  read_ranks(options, "RANK", "WORLD_SIZE", "LOCAL_RANK");
  if (options.size == 1) return;
  // Without --rdzv-id, torchrun calls every run "none".
  const std::string name = variable("TORCHELASTIC_RUN_ID").value_or("none");
  if (name != "none") options.run_id = name;
  const auto address = variable("MASTER_ADDR");
  if (!address) refuse_variable("MASTER_ADDR", "the name or address of rank 0's host");
  options.address = *address;
  options.port = given_port();
  if (!variable("LOCAL_RANK") && (*address == kLoopback || *address == "localhost")) {
    options.local_rank = options.rank;
  }
  // The second is set by Kubeflow's operator.
  const auto one_host = equals("LOCAL_WORLD_SIZE", options.size);
  place_rank_0(options, one_host ? one_host : equals("PET_NNODES", 1));
  if (variable("TORCHELASTIC_USE_AGENT_STORE") == "True") {
    // The agents of one job can disagree on the restart count, so it is not part of the key. Rank 0
    // overwrites its last port, and a rank that finds the old one closed looks again.
    options.launcher_store_key = "lockstep/" + name;
    // Only this job's ranks use that store, so any name will do.
    options.run_id = name;
  }
}

void read_open_mpi(WorldOptions& options) {
  read_ranks(options, "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK");
  if (const auto address = variable("MASTER_ADDR")) {
    options.address = *address;
  } else if (variable("OMPI_COMM_WORLD_LOCAL_SIZE") != variable("OMPI_COMM_WORLD_SIZE")) {
    refuse_variable("MASTER_ADDR", "rank 0's host, as in: mpirun -x MASTER_ADDR=HOST");
  }
  place_rank_0(options, equals("OMPI_COMM_WORLD_LOCAL_SIZE", options.size));
  options.run_id =
      variable("PMIX_NAMESPACE").value_or(variable("OMPI_MCA_ess_base_jobid").value_or(""));
  options.port = port_for_job(options.run_id);
}

std::string slurm_step() {
  return variable("SLURM_JOB_ID").value_or("") + "." + variable("SLURM_STEP_ID").value_or("");
}

// MPICH's and Intel's mpiexec name no job. On one host, their proxy's process tells runs apart.
std::optional<std::string> pmi_proxy() {
  ucred peer{};
  socklen_t length = sizeof peer;
  const int fd = variable("PMI_FD") ? number_in("PMI_FD", 0, INT32_MAX, "a descriptor") : -1;
  if (getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &length) != 0 || peer.pid <= 0)
    return std::nullopt;
  return "mpiexec " + std::to_string(peer.pid);
}

void read_pmi(WorldOptions& options) {
  read_ranks(options, "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID");
  if (options.size == 1) return;
  const bool one_host = variable("MPI_LOCALNRANKS") == variable("PMI_SIZE");
  // In a Slurm job the proxies are one step, and the first has rank 0.
  const auto step_host = first_host(variable("SLURM_STEP_NODELIST").value_or(""));
  if (const auto address = variable("MASTER_ADDR")) {
    options.address = *address;
  } else if (!one_host && step_host) {
    options.address = *step_host;
  } else if (!one_host) {
    refuse_variable("MASTER_ADDR", "rank 0's host, as in: mpiexec -genv MASTER_ADDR HOST");
  }
  place_rank_0(options, equals("MPI_LOCALNRANKS", options.size));
  options.run_id = (one_host ? pmi_proxy() : std::nullopt).value_or(step_host ? slurm_step() : "");
  options.port = port_for_job(options.run_id);
}

// srun sets PMI's variables too, with --mpi=pmi2. Otherwise Slurm's are those of mpiexec's proxy.
bool is_under_pmi() {
  return variable("PMI_SIZE") &&
         (variable("MPI_LOCALRANKID") || variable("PMI_SIZE") != variable("SLURM_STEP_NUM_TASKS"));
}

void read_slurm(WorldOptions& options) {
  read_ranks(options, "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID");
  if (const auto address = variable("MASTER_ADDR")) {
    options.address = *address;
  } else if (options.size > 1 && variable("SLURM_STEP_NUM_NODES") != "1") {
    const auto host = first_host(variable("SLURM_STEP_NODELIST").value_or(""));
    if (!host) refuse_variable("SLURM_STEP_NODELIST", "a list of hosts, unless MASTER_ADDR is set");
    options.address = *host;
  }
  const std::string step = slurm_step();
  options.port = port_for_job(step);
  // Each part of a heterogeneous job has a number of its own.
  if (variable("SLURM_HET_SIZE")) return;
  options.run_id = step;
  place_rank_0(options, equals("SLURM_STEP_NUM_NODES", 1));
}

// With -pmi-port, mpiexec tells its processes neither their ranks nor their number.
bool is_under_pmi_port() {
  return variable("PMI_ID") && variable("PMI_PORT");
}

// A leftover variable would make each of a launcher's processes train alone, into the same files.
void refuse_false_solitude() {
  // These two really do start runs of their own inside another launcher's processes.
  if (variable("LOCKSTEP_NOTICE_FD") || variable("TORCHELASTIC_RUN_ID")) return;
  if (is_under_pmi_port() && !variable("PMI_SIZE")) {
    refuse_variable("PMI_SIZE", "set under this MPI; start mpiexec without -pmi-port");
  }
  const char* alone = nullptr;
  for (const char* size :
       {"WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"}) {
    if (equals(size, 1) == true && alone == nullptr) alone = size;
    if (equals(size, 1) != false || alone == nullptr) continue;
    throw UsageError(std::string(alone) + " is 1, but " + size + " is " + *variable(size) +
                     ", so each process would train alone; unset the leftover variables of the "
                     "one launcher, such as RANK and WORLD_SIZE, or if each process is meant to be "
                     "a run, start it with lockstep-run -n 1");
  }
}

void read_device(WorldOptions& options) {
  const auto name = variable("LOCKSTEP_DEVICE");
  if (!name) return;
  if (*name == "cpu" || *name == "cuda") {
    options.device = c10::Device(*name);
    return;
  }
  int index = -1;
  const char* digits = name->c_str() + (name->starts_with("cuda:") ? 5 : name->size());
  const auto [end, error] = std::from_chars(digits, name->c_str() + name->size(), index);
  if (error != std::errc() || *end != '\0') index = -1;
  if (index < 0 || index > INT8_MAX) refuse_variable("LOCKSTEP_DEVICE", "cpu, cuda or cuda:N");
  options.device = c10::Device(c10::kCUDA, static_cast<c10::DeviceIndex>(index));
}

void read_limit(Seconds& limit, const char* name) {
  if (!variable(name)) return;
  limit = Seconds(number_in(name, 1e-3, 1e7, "a number of seconds from 0.001 to 10000000"));
}

void read_own_variables(WorldOptions& options) {
  options.run_id = variable("LOCKSTEP_RUN_ID").value_or(options.run_id);
  read_device(options);
  options.network_interface = variable("LOCKSTEP_INTERFACE").value_or("");
  read_limit(options.limits.rendezvous, "LOCKSTEP_RENDEZVOUS_SECONDS");
  read_limit(options.limits.heartbeat, "LOCKSTEP_HEARTBEAT_SECONDS");
  read_limit(options.limits.stall, "LOCKSTEP_STALL_SECONDS");
  read_limit(options.limits.report, "LOCKSTEP_REPORT_SECONDS");
}

}  // namespace
}  // namespace lockstep::environment

namespace lockstep {

WorldOptions WorldOptions::from_env() {
  using namespace environment;
  WorldOptions options;
  // The innermost launcher decides: torchrun and mpirun may themselves run under srun. A batch
  // script has SLURM_PROCID too, but no step.
  if (variable("RANK")) {
    read_torch_variables(options);
  } else if (variable("OMPI_COMM_WORLD_RANK")) {
    read_open_mpi(options);
  } else if (is_under_pmi()) {
    read_pmi(options);
  } else if (variable("SLURM_STEP_NUM_TASKS") && !is_under_pmi_port()) {
    read_slurm(options);
  } else if (variable("WORLD_SIZE").value_or("1") != "1") {
    refuse_variable("RANK", "set along with WORLD_SIZE; unset that to run one process");
  }
  if (options.size == 1) refuse_false_solitude();
  read_own_variables(options);
  return options;
}

WorldOptions WorldOptions::from_peers(int rank, int size, Broadcast broadcast) {
  if (!broadcast) throw UsageError("the broadcast is an empty std::function; pass a callable");
  WorldOptions options{.rank = rank, .size = size, .broadcast = std::move(broadcast)};
  environment::read_own_variables(options);
  return options;
}

}  // namespace lockstep
