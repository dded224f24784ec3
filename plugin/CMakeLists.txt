add_subdirectory(src/storage)
