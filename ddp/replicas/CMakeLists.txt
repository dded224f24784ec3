lockstep_add_module(ddp
  alignment.cpp distributed_data_parallel.cpp drift_guard.cpp exchange.cpp fold.cpp guards.cpp
  reducer.cpp replicas.cpp sampler_guard.cpp step_header.cpp random/random_streams.cpp
  reports/name_patterns.cpp reports/pace_report.cpp reports/unused_report.cpp
  shares/circumstances.cpp shares/share_sum.cpp)
target_include_directories(lockstep_ddp PRIVATE . ../world)
target_link_libraries(lockstep_ddp PUBLIC lockstep::world lockstep::training)

if(LOCKSTEP_CUDA)
  target_sources(lockstep_ddp PRIVATE random/gpu_counter_cuda.cpp)
  target_link_libraries(lockstep_ddp PRIVATE lockstep::cuda)
else()
  target_sources(lockstep_ddp PRIVATE random/gpu_counter_no_cuda.cpp)
endif()
