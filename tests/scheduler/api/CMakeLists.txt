cistern_test(access_test SOURCES access_test.cc DEPS cistern_security cistern_tcp cistern_test_support)
cistern_test(read_pace_test SOURCES read_pace_test.cc DEPS cistern_common)

add_subdirectory(grpc)
add_subdirectory(http)
