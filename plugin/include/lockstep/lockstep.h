#pragma once

// All of lockstep::plugin, with the optimizers that it fuses.

#include <lockstep/amp/amp.h>
#include <lockstep/ddp/distributed_data_parallel.h>
#include <lockstep/ddp/sync_batch_norm.h>
#include <lockstep/ddp/world.h>
#include <lockstep/plugin/displays.h>
#include <lockstep/plugin/hooks.h>
#include <lockstep/plugin/plugin.h>
#include <lockstep/plugin/safetensors.h>
#include <lockstep/plugin/saved.h>
#include <lockstep/samplers/distributed_sampler.h>
#include <lockstep/training/lamb.h>
#include <lockstep/training/parameter_groups.h>
#include <lockstep/training/recompute.h>
#include <torch/optim/adagrad.h>
#include <torch/optim/adam.h>
#include <torch/optim/adamw.h>
#include <torch/optim/rmsprop.h>
#include <torch/optim/sgd.h>
