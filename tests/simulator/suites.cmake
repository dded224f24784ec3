# What runs on simulated GPUs. `make test` runs each suite's QUICK tests, and `ctest -C Soak -R soak`
# runs all of them with several seeds, but for those in SKIP.
#
# The suites docs, launcher, package, samplers and storage have no code for a device. The tests
# of lockstep-vocoder that name the CPU stay there, and OnGpus.* run that program on GPUs.

function(lockstep_simulate suite)
  cmake_parse_arguments(arg "" GPUS "QUICK;SKIP" ${ARGN})
  if(NOT TARGET ${suite}_tests)
    return()
  endif()
  list(JOIN arg_QUICK ":" quick)
  list(JOIN arg_SKIP ":" skip)
  add_test(NAME simulated_${suite} COMMAND lockstep-simulate --gpus ${arg_GPUS} --
           $<TARGET_FILE:${suite}_tests> --gtest_brief=1 "--gtest_filter=${quick}-${skip}")
  set_tests_properties(simulated_${suite} PROPERTIES TIMEOUT 1500)
  foreach(seed 1 2 3)
    add_test(NAME soak_${suite}_${seed} CONFIGURATIONS Soak COMMAND lockstep-simulate --gpus 4
             --seed ${seed} -- $<TARGET_FILE:${suite}_tests> --gtest_brief=1
             "--gtest_filter=*-${skip}")
    set_tests_properties(soak_${suite}_${seed} PROPERTIES TIMEOUT 7200)
  endforeach()
endfunction()

lockstep_simulate(simulator GPUS 3 QUICK *)
lockstep_simulate(amp GPUS 2 QUICK *)
lockstep_simulate(training GPUS 2 QUICK *)
lockstep_simulate(kernels GPUS 2 QUICK */gpu Gpu.*
  # It passes, but interpreting 2^31 elements takes minutes.
  SKIP Gpu.ReachesPastTwoToTheThirtyOneElements)
lockstep_simulate(gpu GPUS 3 QUICK DeviceFault.* Launches.Held* Memory.* Ordering.* Streams.* Waits.*)
lockstep_simulate(ddp GPUS 3 QUICK Collective.* SyncBatchNorm.* Fault.RankIsFrozen)
lockstep_simulate(plugin GPUS 3
  QUICK Aborts.* Capture.* Cleanups.* Edit.* Hooks.* Loop.* Precision.Overflow* Precision.Wire*
        Rescue.* Resume.* Saves.* Sharding.* Graph.B* Graph.Nested* Graph.Parameters*
  # Simulated operators round as the rank's processor does, and real GPUs of one kind all alike.
  SKIP Loop.UnlikeMachinesStayBitwiseEqual)
lockstep_simulate(defaults GPUS 3 QUICK Noise.* TrueGradients.In* TrueGradients.AnOverflow* *.AKeptView*)
lockstep_simulate(memory GPUS 3 QUICK *)
lockstep_simulate(shares GPUS 3 QUICK SameBits.Random* ShareLoops.*)
lockstep_simulate(trainers GPUS 3 QUICK Bare.* Buffers.* Earlier.* Forward.* Masters.* OwnSave.*)
lockstep_simulate(reference_models GPUS 3 QUICK OnGpus.* */gpu GpuShape.Products*)
lockstep_simulate(checkpoints GPUS 3 QUICK *.S5* *.AStored* AddedState.* Groups.* Keeping.Ruined*)
lockstep_simulate(clusters GPUS 3 QUICK *.F5* *.ARestartLoses*
  # The simulated NCCL has no network, and takes two hosts' first GPUs for one.
  SKIP Hosts.* MpiProgram.*)
