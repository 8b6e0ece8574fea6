cistern_library(cistern_json
  SOURCES reader.cc writer.cc
  DEPS cistern_common)
