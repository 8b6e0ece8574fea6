find_package(benchmark CONFIG REQUIRED)
find_package(GTest CONFIG REQUIRED)
find_package(rapidcheck CONFIG REQUIRED)
include(GoogleTest)

cistern_header_set(cistern_unoptimized_tests HEADERS <gmock/gmock.h> DEPS GTest::gmock OPTIONS -O0)

add_custom_target(unit_tests)

add_subdirectory(support)
add_subdirectory(common)
if(CISTERN_HAS_CUDA)
  add_subdirectory(gpusim)
endif()
add_subdirectory(kernels)
add_subdirectory(worker)
add_subdirectory(grammar)
add_subdirectory(scheduler)
add_subdirectory(simulation)
add_subdirectory(bench)
add_subdirectory(fuzz)

# What `./run test quick` runs. The kernels on imitated CPUs would double its time.
get_target_property(quick_programs unit_tests MANUALLY_ADDED_DEPENDENCIES)
list(REMOVE_ITEM quick_programs imitated_kernels_test)
add_custom_target(quick_tests)
add_dependencies(quick_tests cistern cistern-worker ${quick_programs})
