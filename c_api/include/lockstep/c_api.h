/* Lockstep for C, and for any language whose LibTorch binding holds an at::Tensor.
 *
 * Each call returns LOCKSTEP_OK or the kind of its error. No pointer may be null. Text is UTF-8 and
 * ends with a zero. `options` is a JSON object, whose keys docs/other-languages.md lists. Calls
 * marked collective are made by every rank in the same order. Use a world and its plugins from one
 * thread at a time. */
#ifndef LOCKSTEP_C_API_H
#define LOCKSTEP_C_API_H

/* NOLINTBEGIN: this is C99 */
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

enum {
  LOCKSTEP_OK = 0,
  /* A bad argument, a call at the wrong moment, or another LibTorch. */
  LOCKSTEP_USAGE_ERROR = 1,
  LOCKSTEP_TRAINING_ERROR = 2,
  LOCKSTEP_CHECKPOINT_ERROR = 3,
  LOCKSTEP_DISTRIBUTED_ERROR = 4,
  LOCKSTEP_OTHER_ERROR = 5
};

/* The message of this thread's last failed call, until its next one fails. */
const char* lockstep_error(void);

typedef struct lockstep_world lockstep_world;

/* Collective. Meets the ranks that the launcher's environment names. The program's LibTorch is
 * loaded already, and `torch_version` is its version, such as "2.11.0" or "2.11.0+cu130". */
int lockstep_world_open(const char* torch_version, lockstep_world** world);
/* Sets the handle to null. Once its plugins are closed too, it waits for the other ranks. */
int lockstep_world_close(lockstep_world** world);
/* `gpu` is the one on which this rank's tensors belong, or -1 for the CPU. */
int lockstep_world_place(lockstep_world* world, int* rank, int* size, int* gpu);
/* Collective. The mean over all samples, given this rank's mean over `count` of them. All ranks
 * give the same `name`. */
int lockstep_world_mean(lockstep_world* world, const char* name, double value, int64_t count,
                        double* mean);
/* Makes SIGTERM and SIGINT set `stop_requested` on all ranks, and no longer end the process. */
int lockstep_world_stop_on_signals(lockstep_world* world);

typedef struct lockstep_plugin lockstep_plugin;

enum { LOCKSTEP_BUFFER = -1 };

/* Makes a plugin that takes tensors until it is attached. */
int lockstep_open(lockstep_world* world, lockstep_plugin** plugin);
/* `tensor` points to an at::Tensor, and is not kept: the plugin holds the tensor itself. `group`
 * counts from 0 in the option "groups", or is LOCKSTEP_BUFFER for state that is not trained. A
 * frozen parameter belongs in a group too, and a tied one may be added under each of its names. */
int lockstep_add_tensor(lockstep_plugin* plugin, const char* name, const void* tensor, int group);
/* Collective. Makes the optimizer, gives all ranks rank 0's values, and casts them. */
int lockstep_attach(lockstep_plugin* plugin, const char* options);
/* Collective once attached. Leaves the tensors with their own types and trained values. Unless a
 * forward is open, it frees the plugin and sets the handle to null even if it fails. */
int lockstep_close(lockstep_plugin** plugin);

/* Between these two, on one thread, operators run in the plugin's precision. */
int lockstep_begin_forward(lockstep_plugin* plugin);
int lockstep_end_forward(lockstep_plugin* plugin);
/* `loss` points to an at::Tensor that is a mean over `samples`, and the step takes the mean over
 * all samples. With -1 each micro-batch weighs the same, and each rank by its part of the sampler's
 * batch, if there is one. */
int lockstep_backward(lockstep_plugin* plugin, const void* loss, int64_t samples);
/* Collective. Averages, clips, updates and clears the gradients. */
int lockstep_step(lockstep_plugin* plugin);
/* Collective. Takes the step with the micro-batches so far, as at the end of the data. */
int lockstep_flush(lockstep_plugin* plugin);

typedef struct lockstep_result {
  double grad_norm;
  double loss_scale;
  /* Each is 0 or 1. A call that only ended a micro-batch neither applied nor skipped an update. */
  int applied;
  int skipped;
} lockstep_result;

/* Of the last step. On a GPU it waits for that. */
int lockstep_step_result(lockstep_plugin* plugin, lockstep_result* result);
/* The steps taken, the sampler's epoch or else 0, and whether the loop should end. Never waits. */
int lockstep_progress(lockstep_plugin* plugin, int64_t* steps, int64_t* epoch, int* stop_requested);

int lockstep_get_lr(lockstep_plugin* plugin, int group, double* rate);
/* All ranks set the same. */
int lockstep_set_lr(lockstep_plugin* plugin, int group, double rate);

/* Gives an attached plugin its one sampler, whose position is checkpointed. */
int lockstep_add_sampler(lockstep_plugin* plugin, const char* options);
/* This rank's items of the next batch, which count from 0 and last until the next call. With a
 * `count` of 0 the rank only steps. -1 ends an epoch, and the next call begins another. */
int lockstep_next_batch(lockstep_plugin* plugin, const int64_t** items, int64_t* count);

/* Collective, between steps. Publishes a checkpoint under `root`. */
int lockstep_save(lockstep_plugin* plugin, const char* root, const char* options);
/* Collective. Loads the checkpoint that was saved last under `root`, if there is one. */
int lockstep_resume(lockstep_plugin* plugin, const char* root);
/* Collective. From now on, when a rank is lost, a survivor saves under `root`. */
int lockstep_rescue_to(lockstep_plugin* plugin, const char* root);

#ifdef __cplusplus
}
#endif
/* NOLINTEND */

#endif
