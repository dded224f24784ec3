lockstep_add_module(samplers src/distributed_sampler.cpp src/batch_order.cpp src/sampler_state.cpp)
target_link_libraries(lockstep_samplers PUBLIC lockstep::core)
