/* Trains through the C interface. Prints the last loss, its gradient's norm, and the seconds. */

#include <lockstep/c_api.h>
#include <stdio.h>
#include <stdlib.h>

#include "binding.h"

static void check(int code) {
  if (code == LOCKSTEP_OK) return;
  fprintf(stderr, "%s\n", lockstep_error());
  exit(1);
}

int main(int argc, char** argv) {
  if (argc != 3) return fputs("usage: host_c FOLDER STEPS\n", stderr), 2;

  /* Attach. */
  lockstep_world* world;
  lockstep_plugin* plugin;
  int rank, size, gpu;
  check(lockstep_world_open(binding_version(), &world));
  check(lockstep_world_place(world, &rank, &size, &gpu));
  binding_start(gpu);
  check(lockstep_open(world, &plugin));
  check(lockstep_add_tensor(plugin, "in.weight", binding_tensor(0), 0));
  check(lockstep_add_tensor(plugin, "out.weight", binding_tensor(1), 0));
  check(lockstep_add_tensor(plugin, "out.bias", binding_tensor(2), 1));
  check(lockstep_add_tensor(plugin, "in.mean", binding_tensor(3), LOCKSTEP_BUFFER));
  check(lockstep_attach(plugin,
                        "{\"opt_level\": \"O2\", \"max_grad_norm\": 1, \"optimizer\": \"AdamW\","
                        " \"groups\": [{\"lr\": 1e-3}, {\"lr\": 1e-2, \"weight_decay\": 0}]}"));
  check(lockstep_add_sampler(plugin, "{\"dataset_size\": 1000, \"global_batch_size\": 111}"));
  check(lockstep_resume(plugin, argv[1]));
  check(lockstep_rescue_to(plugin, argv[1]));

  /* Train. */
  const double start = binding_seconds();
  lockstep_result result = {0};
  double mean = 0;
  for (;;) {
    int64_t steps, epoch, count;
    int stop;
    check(lockstep_progress(plugin, &steps, &epoch, &stop));
    if (stop || steps >= atoll(argv[2])) break;
    const int64_t* items;
    check(lockstep_next_batch(plugin, &items, &count));
    if (count < 0) continue;
    double value = 0;
    if (count > 0) {
      check(lockstep_begin_forward(plugin));
      const void* loss = binding_loss(items, count);
      check(lockstep_end_forward(plugin));
      check(lockstep_backward(plugin, loss, count));
      value = binding_value(loss);
    }
    check(lockstep_set_lr(plugin, 0, 0.1 / (double)(100 + steps)));
    check(lockstep_step(plugin));
    check(lockstep_step_result(plugin, &result));
    check(lockstep_world_mean(world, "loss", value, count, &mean));
  }
  if (rank == 0) printf("%.9f %.9f %.3f\n", mean, result.grad_norm, binding_seconds() - start);
  check(lockstep_save(plugin, argv[1], "{}"));
  check(lockstep_close(&plugin));
  check(lockstep_world_close(&world));
  return 0;
}
