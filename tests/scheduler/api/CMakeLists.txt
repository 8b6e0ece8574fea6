cistern_test(access_test SOURCES access_test.cc DEPS cistern_security cistern_tcp cistern_test_support)

add_subdirectory(grpc)
add_subdirectory(http)
