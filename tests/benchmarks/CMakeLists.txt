if(NOT TARGET lockstep-bench-worker OR NOT LOCKSTEP_PYTHON)
  return()
endif()
set(folder "${PROJECT_SOURCE_DIR}/benchmarks")

add_test(NAME benchmark_peer COMMAND "${LOCKSTEP_PYTHON}" -B "${folder}/peer/check.py")
set_tests_properties(benchmark_peer PROPERTIES SKIP_RETURN_CODE 77)

# Toy sizes: every kind of worker runs and applies its steps. No time is judged.
add_test(NAME benchmark_smoke
  COMMAND "${LOCKSTEP_PYTHON}" -B "${folder}/run.py" --smoke --device cpu
          --only tail_paper_fp32 tail_paper_o2 step_small_half step_stock_layers overheads state operators
          step_captured waveglow rules peaks registers counts saves restarts
          step_recompute_time state_bytes_zero2_compact_8 sharded_traffic step_sharded_vs_fsdp2
          tail_compact_vs_bitsandbytes step_shares_time_8 recovery_seconds
          --bin "$<TARGET_FILE_DIR:lockstep-bench-worker>" --out "${CMAKE_CURRENT_BINARY_DIR}/smoke")
set_tests_properties(benchmark_smoke PROPERTIES TIMEOUT 600)
