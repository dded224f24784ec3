lockstep_add_module(samplers src/distributed_sampler.cpp src/batch_order.cpp src/sampler_state.cpp)
# Only for the error types, which need no library.
target_include_directories(lockstep_samplers
  PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/core/include>)
