// Note [Two libraries]
//
// A library that links LibTorch cannot be loaded beside another version of it, and so could not say
// what is wrong. This one links none. It checks the version, and only then loads the library that
// has the same functions for real. Those throw, and are given no null pointer.

#include <dlfcn.h>
#include <link.h>
#include <lockstep/c_api.h>
#include <lockstep/ddp/error.h>

#include <atomic>
#include <string_view>

namespace {

using lockstep::UsageError;

thread_local std::string last_message;
std::atomic<void*> real_library = nullptr;

int failed(int code, const char* call, std::string_view what) noexcept {
  try {
    // LibTorch's errors go on with a stack trace.
    last_message = std::string(call) + ": ";
    last_message += what.substr(0, what.find("\nException raised from"));
  } catch (const std::bad_alloc&) {
    last_message.clear();
  }
  return code;
}

template <typename Action>
int as_code(const char* call, const Action& action) {
  try {
    return action();
  } catch (const UsageError& error) {
    return failed(LOCKSTEP_USAGE_ERROR, call, error.what());
  } catch (const lockstep::TrainingError& error) {
    return failed(LOCKSTEP_TRAINING_ERROR, call, error.what());
  } catch (const lockstep::CheckpointError& error) {
    return failed(LOCKSTEP_CHECKPOINT_ERROR, call, error.what());
  } catch (const lockstep::DistributedError& error) {
    return failed(LOCKSTEP_DISTRIBUTED_ERROR, call, error.what());
  } catch (const std::exception& error) {
    return failed(LOCKSTEP_OTHER_ERROR, call, error.what());
  } catch (...) {
    return failed(LOCKSTEP_OTHER_ERROR, call, "an exception that is no std::exception");
  }
}

template <typename Argument>
void require_not_null(Argument argument, int position) {
  if constexpr (std::is_pointer_v<Argument>) {
    if (argument == nullptr) throw UsageError("argument " + std::to_string(position) + " is null");
  }
}

/// Calls the real function of that name, which has these very types.
template <typename... Arguments>
int pass_on(const char* call, Arguments... arguments) {
  return as_code(call, [&] {
    int position = 0;
    (require_not_null(arguments, ++position), ...);
    if (real_library == nullptr) throw UsageError("no world has been opened");
    return reinterpret_cast<int (*)(Arguments...)>(::dlsym(real_library, call))(arguments...);
  });
}

int load_beside(std::string_view torch_version) {
  const std::string remedy = "; build Lockstep with the host's own LibTorch";
  if (torch_version.substr(0, torch_version.find_first_not_of("0123456789.")) != BUILT_WITH) {
    throw UsageError("the host has LibTorch '" + std::string(torch_version) +
                     "', and Lockstep was built with " BUILT_WITH + remedy);
  }
  if (real_library != nullptr) return LOCKSTEP_OK;
  // Otherwise ours would be loaded, and the host's beside it later.
  void* torch = ::dlopen("libtorch_cpu.so", RTLD_LAZY | RTLD_NOLOAD);
  link_map* loaded = nullptr;
  if (torch == nullptr || ::dlinfo(torch, RTLD_DI_LINKMAP, static_cast<void*>(&loaded)) != 0)
    throw UsageError("this process has no libtorch_cpu.so yet; let the binding load it first");
  real_library = ::dlopen("$ORIGIN/" REAL_LIBRARY, RTLD_NOW | RTLD_LOCAL);
  if (real_library != nullptr) return LOCKSTEP_OK;
  throw UsageError("Lockstep was built with LibTorch " BUILT_WITH ", and does not load beside " +
                   std::string(loaded->l_name) + remedy + " (" + ::dlerror() + ")");
}

}  // namespace

const char* lockstep_error() {
  return last_message.c_str();
}

int lockstep_world_open(const char* torch_version, lockstep_world** world) {
  const int code = as_code(__func__, [&] {
    require_not_null(torch_version, 1);
    return load_beside(torch_version);
  });
  return code != LOCKSTEP_OK ? code : pass_on(__func__, torch_version, world);
}
int lockstep_world_close(lockstep_world** world) {
  return pass_on(__func__, world);
}
int lockstep_world_place(lockstep_world* world, int* rank, int* size, int* gpu) {
  return pass_on(__func__, world, rank, size, gpu);
}
int lockstep_world_mean(lockstep_world* world, const char* name, double value, int64_t count,
                        double* mean) {
  return pass_on(__func__, world, name, value, count, mean);
}
int lockstep_world_stop_on_signals(lockstep_world* world) {
  return pass_on(__func__, world);
}
int lockstep_open(lockstep_world* world, lockstep_plugin** plugin) {
  return pass_on(__func__, world, plugin);
}
int lockstep_add_tensor(lockstep_plugin* plugin, const char* name, const void* tensor, int group) {
  return pass_on(__func__, plugin, name, tensor, group);
}
int lockstep_attach(lockstep_plugin* plugin, const char* options) {
  return pass_on(__func__, plugin, options);
}
int lockstep_close(lockstep_plugin** plugin) {
  return pass_on(__func__, plugin);
}
int lockstep_begin_forward(lockstep_plugin* plugin) {
  return pass_on(__func__, plugin);
}
int lockstep_end_forward(lockstep_plugin* plugin) {
  return pass_on(__func__, plugin);
}
int lockstep_backward(lockstep_plugin* plugin, const void* loss, int64_t samples) {
  return pass_on(__func__, plugin, loss, samples);
}
int lockstep_step(lockstep_plugin* plugin) {
  return pass_on(__func__, plugin);
}
int lockstep_flush(lockstep_plugin* plugin) {
  return pass_on(__func__, plugin);
}
int lockstep_step_result(lockstep_plugin* plugin, lockstep_result* result) {
  return pass_on(__func__, plugin, result);
}
int lockstep_progress(lockstep_plugin* plugin, int64_t* steps, int64_t* epoch,
                      int* stop_requested) {
  return pass_on(__func__, plugin, steps, epoch, stop_requested);
}
int lockstep_get_lr(lockstep_plugin* plugin, int group, double* rate) {
  return pass_on(__func__, plugin, group, rate);
}
int lockstep_set_lr(lockstep_plugin* plugin, int group, double rate) {
  return pass_on(__func__, plugin, group, rate);
}
int lockstep_add_sampler(lockstep_plugin* plugin, const char* options) {
  return pass_on(__func__, plugin, options);
}
int lockstep_next_batch(lockstep_plugin* plugin, const int64_t** items, int64_t* count) {
  return pass_on(__func__, plugin, items, count);
}
int lockstep_save(lockstep_plugin* plugin, const char* root, const char* options) {
  return pass_on(__func__, plugin, root, options);
}
int lockstep_resume(lockstep_plugin* plugin, const char* root) {
  return pass_on(__func__, plugin, root);
}
int lockstep_rescue_to(lockstep_plugin* plugin, const char* root) {
  return pass_on(__func__, plugin, root);
}
