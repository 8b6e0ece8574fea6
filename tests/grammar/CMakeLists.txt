add_subdirectory(pieces)
