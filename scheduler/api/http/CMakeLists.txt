cistern_library(cistern_http_api
  SOURCES admin_routes.cc admission.cc connection.cc connection_deadlines.cc http_server.cc
          inference_routes.cc model_routes.cc request_head.cc request_parser.cc response_head.cc
          routes.cc web_pages.cc
  DEPS cistern_dialects cistern_security Boost::headers)
