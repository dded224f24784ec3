lockstep_add_module(core
  src/any_layout.cpp src/files.cpp src/hash.cpp src/cpu_copy.cpp src/models.cpp
  src/feeds.cpp src/operator_watch.cpp src/pinned.cpp src/severed.cpp)
set_source_files_properties(src/files.cpp src/hash.cpp PROPERTIES SKIP_PRECOMPILE_HEADERS ON)
# Without NDEBUG, RecordFunction::inputs() asserts a flag that a release LibTorch never sets.
set_source_files_properties(src/operator_watch.cpp PROPERTIES SKIP_PRECOMPILE_HEADERS ON
                            COMPILE_DEFINITIONS NDEBUG)
