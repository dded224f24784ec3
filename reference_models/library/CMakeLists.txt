# Loading a model and synthesising, with no audio files and no command line.
lockstep_add_module(vocoder
  mel_source.cpp mel_statistics.cpp notes.cpp sampling.cpp saved_model.cpp synthesizer.cpp
  values.cpp weights.cpp)
target_link_libraries(lockstep_vocoder PUBLIC lockstep::reference_models lockstep::storage
                      PRIVATE lockstep::samplers)
