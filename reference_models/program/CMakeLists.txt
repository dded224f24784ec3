find_package(CLI11 2.1 REQUIRED)
foreach(library mpg123 sndfile soxr)
  find_library(LOCKSTEP_${library}_LIBRARY ${library} REQUIRED)
  find_path(LOCKSTEP_${library}_INCLUDE_DIR ${library}.h REQUIRED)
endforeach()

# Everything but main(), so that the tests can call it.
add_library(lockstep_vocoder_program STATIC
  arguments.cpp checks.cpp common_options.cpp config_file.cpp file_commands.cpp file_jobs.cpp
  settings.cpp synthesis.cpp text.cpp verify.cpp
  data/audio_file.cpp data/clip_list.cpp data/corpus.cpp data/file_list.cpp
  data/generated_speech.cpp data/mel_files.cpp data/mpeg_decoder.cpp data/npy.cpp data/pairs.cpp
  data/sndfile_decoder.cpp
  output/chart.cpp output/console.cpp output/page.cpp output/sound_writer.cpp
  training/batches.cpp training/compare.cpp training/compare_report.cpp training/evaluation.cpp
  training/launch_marks.cpp training/replica.cpp training/run_folder.cpp training/run_log.cpp
  training/run_report.cpp training/saves.cpp training/starting_weights.cpp training/step_lines.cpp
  training/stock.cpp training/train.cpp)
target_include_directories(lockstep_vocoder_program PUBLIC . ../library)
target_include_directories(lockstep_vocoder_program
  SYSTEM PUBLIC "${LOCKSTEP_sndfile_INCLUDE_DIR}"
  PRIVATE "${LOCKSTEP_mpg123_INCLUDE_DIR}" "${LOCKSTEP_soxr_INCLUDE_DIR}")
target_compile_definitions(lockstep_vocoder_program
  PRIVATE LOCKSTEP_VOCODER_VERSION="${PROJECT_VERSION}")
target_link_libraries(lockstep_vocoder_program
  PUBLIC lockstep::vocoder lockstep::plugin nlohmann_json::nlohmann_json
         "${LOCKSTEP_sndfile_LIBRARY}"
  PRIVATE CLI11::CLI11 "${LOCKSTEP_mpg123_LIBRARY}" "${LOCKSTEP_soxr_LIBRARY}")
lockstep_use_pch(lockstep_vocoder_program)

add_executable(lockstep-vocoder main.cpp)
target_link_libraries(lockstep-vocoder PRIVATE lockstep_vocoder_program lockstep::launch)
lockstep_use_pch(lockstep-vocoder)
