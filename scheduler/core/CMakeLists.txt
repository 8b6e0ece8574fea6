cistern_library(cistern_core
  SOURCES block_pool.cc masks.cc policy.cc prefix_cache.cc scheduler.cc sequence.cc
  DEPS cistern_common)
