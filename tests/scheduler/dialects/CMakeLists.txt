cistern_test(dialects_test
  SOURCES agent_requests_test.cc requests_test.cc
  DEPS cistern_dialects)

cistern_test(dialects_memory_test
  SOURCES parse_memory_test.cc reader_memory_test.cc
  DEPS cistern_dialects cistern_heap_use cistern_test_support)
