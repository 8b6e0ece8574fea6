cistern_test(grpc_api_test SOURCES codec_test.cc frame_filter_test.cc DEPS cistern_grpc_api)
