cistern_test(bench_test
  SOURCES bench_test.cc
  DEPS cistern_bench)
